//! Who may call an HTTP endpoint. The token is taken out of the request either way.

use std::{collections::HashMap, sync::Mutex};

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::{HeaderMap, StatusCode, header::AUTHORIZATION};
use towline_core::board::Served;
use towline_store::{Holder, Token};

use crate::{App, auth, fleet::locked};

/// By their hash, so that a request costs no query. The number grows with each revocation.
#[derive(Default)]
pub struct KnownTokens(Mutex<(u64, HashMap<String, Token>)>);

impl KnownTokens {
    pub fn forget(&self) {
        let (revocations, known) = &mut *locked(&self.0);
        *revocations += 1;
        known.clear();
    }
}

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

pub async fn admit(app: &App, served: &Served, headers: &mut HeaderMap) -> Result<(), (StatusCode, String)> {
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
    let opens = |token: &Token| match &token.holder {
        _ if auth::has_expired(token) => Err(refused(StatusCode::UNAUTHORIZED, "the token has expired")),
        Holder::User(_) => Ok(()),
        Holder::Endpoint { project, service, .. } if (project, service) == (&served.project, &served.name) => Ok(()),
        _ => Err(refused(StatusCode::FORBIDDEN, "the token is not for this endpoint")),
    };
    let revocations = {
        let (revocations, known) = &*locked(&app.endpoints.tokens.0);
        if let Some(token) = known.get(&hash) {
            return opens(token);
        }
        *revocations
    };
    let token = app.store.token(&hash).await.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    let token = token.ok_or_else(|| refused(StatusCode::UNAUTHORIZED, "the token is wrong or revoked"))?;
    let (now, known) = &mut *locked(&app.endpoints.tokens.0);
    known.extend((*now == revocations).then(|| (hash, token.clone())));
    opens(&token)
}
