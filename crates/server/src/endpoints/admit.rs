//! Who may call an HTTP endpoint. The token is taken out of the request either way.

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::{HeaderMap, StatusCode, header::AUTHORIZATION};
use towline_core::{board::Served, team::Role};
use towline_store::Holder;

use crate::{App, auth};

/// As OpenAI's and Anthropic's clients send a key, or as the password that a browser asks for.
fn take_token(headers: &mut HeaderMap) -> Option<String> {
    let basic =
        headers.get(AUTHORIZATION).and_then(|value| STANDARD.decode(value.as_bytes().strip_prefix(b"Basic ")?).ok());
    let mut token = basic.filter(|login| auth::has_token(login)).inspect(|_| drop(headers.remove(AUTHORIZATION)));
    while let Some((name, _)) = headers.iter().find(|(_, value)| auth::has_token(value.as_bytes())) {
        let (name, is_key) = (name.clone(), name == AUTHORIZATION || name == "x-api-key" || name == "api-key");
        token = token.or(headers.remove(name).filter(|_| is_key).map(|value| value.as_bytes().into()));
    }
    String::from_utf8(token?).ok()?.split([' ', ':']).find(|word| auth::has_token(word.as_bytes())).map(Into::into)
}

pub fn admit(app: &App, served: &Served, headers: &mut HeaderMap) -> Result<(), (StatusCode, String)> {
    let token = take_token(headers);
    if !served.needs_token {
        return Ok(());
    }
    let refused = |status, why: &str| {
        (
            status,
            format!(
                "{why}; `towline tokens create --endpoint {}` makes one, to send as `Authorization: Bearer TOKEN`",
                served.name
            ),
        )
    };
    let hash = auth::hash(&token.ok_or_else(|| refused(StatusCode::UNAUTHORIZED, "this endpoint needs a token"))?);
    let token = app
        .team
        .token(&hash)
        .ok_or_else(|| refused(StatusCode::UNAUTHORIZED, "the token is wrong, revoked or expired"))?;
    let opens = match &token.holder {
        Holder::Endpoint { project, service, maker, .. } => {
            let is_member =
                |user: &String| app.team.roster().users.get(user).is_some_and(|user| user.is(Role::Member, project));
            (project, service) == (&served.project, &served.name) && maker.iter().all(is_member)
        }
        _ => app.team.caller(&token).is_some_and(|caller| caller.is(Role::Member, &served.project)),
    };
    opens.then_some(()).ok_or_else(|| refused(StatusCode::FORBIDDEN, "the token is not for this endpoint"))
}
