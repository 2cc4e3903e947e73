//! Who may call what. The Unix socket belongs to the server's own user; on a port every route but one needs a token.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::header::AUTHORIZATION,
    middleware::Next,
    response::Response,
};
use towline_api::{
    PREFIX,
    tls::{PIN_SEPARATOR, hex, sha256},
};
use towline_core::{Period, Time};
use towline_store::{Holder, Token};

use crate::{
    App,
    error::{Error, Result},
    now,
};

pub const ADMIN_TOKEN: &str = "admin-token";
const ADMIN: &str = "admin";

/// The token that a request on the port came with. One on the Unix socket has none.
#[derive(Clone)]
pub struct Caller(pub Token);

/// Tokens are long and random, so a fast hash is enough.
pub fn hash(token: &str) -> String {
    sha256(token.split(PIN_SEPARATOR).next().unwrap_or_default().as_bytes())
}

fn with_pin(app: &App, token: &str) -> String {
    let secret = token.split(PIN_SEPARATOR).next().unwrap_or_default();
    app.fingerprint.as_ref().map_or(secret.into(), |pin| format!("{secret}{PIN_SEPARATOR}{pin}"))
}

pub fn random_word() -> Result<String> {
    let mut random = [0; 20];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| Error::Internal("the system has no random numbers".into()))?;
    Ok(hex(&random))
}

/// Whether the text has one of Towline's tokens in it, by their form.
pub fn has_token(text: &[u8]) -> bool {
    text.windows(44)
        .any(|word| word.starts_with(b"tl") && word[3] == b'_' && word[4..].iter().all(u8::is_ascii_hexdigit))
}

/// Returns the record, and the text that is never stored.
pub async fn issue(app: &App, holder: Holder, lifetime: Option<Period>) -> Result<(Token, String)> {
    let kind = match holder {
        Holder::User(_) => "tlu",
        Holder::Code(_) => "tlc",
        Holder::Agent(_) => "tla",
        Holder::Endpoint { .. } => "tle",
    };
    let text = format!("{kind}_{}", random_word()?);
    // Only Towline's own client makes use of the certificate's fingerprint.
    let text = if matches!(holder, Holder::Endpoint { .. }) { text } else { with_pin(app, &text) };
    let token = Token {
        hash: hash(&text),
        holder,
        created_at: now(),
        expires_at: lifetime.map(|lifetime| Time(now().0 + lifetime.0 as i64)),
    };
    app.store.add_token(&token).await?;
    Ok((token, text))
}

/// Says whether there were any. Expired tokens go too.
pub async fn revoke(app: &App, holder: &Holder) -> Result<bool> {
    let mut any = false;
    for token in app.store.tokens().await?.into_iter().filter(|token| token.holder == *holder || has_expired(token)) {
        any |= app.store.remove_token(&token.hash).await? && token.holder == *holder;
    }
    app.endpoints.forget_tokens();
    Ok(any)
}

pub fn has_expired(token: &Token) -> bool {
    token.expires_at.is_some_and(|at| at <= now())
}

/// Makes sure that the file in the home holds a token that works, and that it names the present certificate.
pub async fn write_admin_token(app: &App) -> anyhow::Result<()> {
    let written = std::fs::read_to_string(app.home.path().join(ADMIN_TOKEN)).unwrap_or_default();
    let text = if app.store.token(&hash(written.trim())).await?.is_some() {
        with_pin(app, written.trim())
    } else {
        let admin = Holder::User(ADMIN.into());
        revoke(app, &admin).await?;
        issue(app, admin, None).await?.1
    };
    Ok(app.home.write(ADMIN_TOKEN, format!("{text}\n").as_bytes())?)
}

/// Goes by the path and lets nothing through by default, so that a new route cannot be left open.
pub async fn require_token(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Result<Response> {
    if request.uri().path() == "/healthz" {
        return Ok(next.run(request).await);
    }
    let header = request.headers().get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
    let text = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, text)| text.trim());
    let text = text.ok_or_else(|| {
        Error::Unauthorized("this server needs a token; set TOWLINE_TOKEN, or run `towline login`".into())
    })?;
    let agent_route = request.uri().path().strip_prefix(PREFIX).and_then(|path| path.strip_prefix("/agent/"));
    if let Some(part) =
        app.store.read_pod_token(text).filter(|_| agent_route.is_some_and(|route| route.starts_with("parcels/")))
    {
        request.extensions_mut().insert(part);
        return Ok(next.run(request).await);
    }
    let token = app.store.token(&hash(text)).await?.filter(|token| !has_expired(token)).ok_or_else(|| {
        Error::Unauthorized(String::from(match agent_route {
            Some("join") => "the registration code is wrong, used or expired; make another with `towline targets registration-code create`",
            Some(_) => "this agent's credential has been revoked; join again with a new registration code",
            None => "the token is wrong, revoked or expired; ask the server's admin for another",
        }))
    })?;
    match (&token.holder, agent_route) {
        (Holder::User(_), None) | (Holder::Code(_), Some("join")) => {}
        (Holder::Agent(_), Some(route)) if route != "join" => {}
        (Holder::Endpoint { service, .. }, _) => {
            return Err(Error::Forbidden(format!("this token opens only the endpoint of `{service}`")));
        }
        (Holder::User(_), _) => {
            return Err(Error::Forbidden("this is a user's token, and an agent needs a registration code".into()));
        }
        _ => {
            return Err(Error::Forbidden(
                "this is an agent's code or credential, which reaches only that agent's work".into(),
            ));
        }
    }
    request.extensions_mut().insert(Caller(token));
    Ok(next.run(request).await)
}
