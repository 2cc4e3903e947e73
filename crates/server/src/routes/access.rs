//! Routes about secrets, tokens and registration codes.

use axum::{
    Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use towline_api::{Failure, NewToken, Secret, SecretScope, SecretValues, Token};
use towline_core::{
    BadValue, Period,
    check::MAX_TEXT,
    name::{check_name, check_secret_name},
    target::TargetType,
    words::quoted,
};
use towline_store::{Holder, Scope};

use super::Shared;
use crate::{
    App, auth,
    error::{Error, Result},
    now,
};

const CODE_LIFETIME: Period = Period::seconds(3600);

fn scope(app: &App, scope: SecretScope) -> Result<Scope> {
    match (scope.target, scope.project) {
        (Some(target), None) => Ok(Scope::Target(app.fleet.find(&target)?.settings.name)),
        (None, Some(project)) => Ok(check_name(&project).map(|()| Scope::Project(project))?),
        _ => Err(Error::Invalid(
            "a secret belongs to a target or to a project; give one of `--target` and `--project`".into(),
        )),
    }
}

/// Lists the names of secrets. No route gives their values.
#[utoipa::path(get, path = "/secrets", params(SecretScope), responses((status = OK, body = Vec<Secret>), (status = "4XX", body = Failure)))]
pub async fn secrets(State(app): Shared, Query(query): Query<SecretScope>) -> Result<Json<Vec<Secret>>> {
    let names = app.store.secret_names(&scope(&app, query)?).await?;
    Ok(Json(names.into_iter().map(|(name, updated_at)| Secret { name, updated_at }).collect()))
}

/// Sets secrets. Attempts that start afterwards get the new values.
#[utoipa::path(put, path = "/secrets", params(SecretScope), request_body = SecretValues, responses((status = NO_CONTENT), (status = "4XX", body = Failure)))]
pub async fn set_secrets(
    State(app): Shared,
    Query(query): Query<SecretScope>,
    body: bytes::Bytes,
) -> Result<StatusCode> {
    // The parser's own message could quote a value.
    let SecretValues(values) = serde_json::from_slice(&body)
        .map_err(|_| Error::Invalid("the body must be a JSON object of names and texts".into()))?;
    for (name, value) in &values {
        check_secret_name(name)?;
        if value.is_empty() || value.len() > MAX_TEXT || value.contains('\0') {
            return Err(Error::Invalid(format!(
                "the value of `{name}` must be text of 1 to {MAX_TEXT} bytes; nothing was set"
            )));
        }
    }
    app.store.set_secrets(&scope(&app, query)?, &values, now()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes a secret.
#[utoipa::path(delete, path = "/secrets/{name}", params(("name" = String, Path), SecretScope), responses((status = NO_CONTENT), (status = "4XX", body = Failure)))]
pub async fn delete_secret(
    State(app): Shared,
    Path(name): Path<String>,
    Query(query): Query<SecretScope>,
) -> Result<StatusCode> {
    check_secret_name(&name)?;
    let scope = scope(&app, query)?;
    let missing = || Error::NotFound(format!("{scope} has no secret `{name}`; `towline secrets list` shows them"));
    app.store.remove_secret(&scope, &name).await?.then_some(StatusCode::NO_CONTENT).ok_or_else(missing)
}

fn lifetime(request: &NewToken) -> std::result::Result<Option<Period>, BadValue> {
    request.expires_in.as_deref().map(str::parse).transpose()
}

fn shown(name: String, token: &towline_store::Token, secret: Option<String>) -> Token {
    let endpoint = if let Holder::Endpoint { project, service, .. } = &token.holder {
        Some(format!("{project}/{service}"))
    } else {
        None
    };
    Token { name, endpoint, secret, created_at: token.created_at, expires_at: token.expires_at }
}

async fn user_tokens(app: &App) -> Result<Vec<Token>> {
    let user = |token: &towline_store::Token| {
        Some(shown(token.name().filter(|_| !auth::has_expired(token))?.into(), token, None))
    };
    let mut tokens: Vec<Token> = app.store.tokens().await?.iter().filter_map(user).collect();
    tokens.sort_by_key(|token| token.created_at);
    Ok(tokens)
}

/// Lists the users' tokens, without their secrets.
#[utoipa::path(get, path = "/tokens", responses((status = OK, body = Vec<Token>)))]
pub async fn tokens(State(app): Shared) -> Result<Json<Vec<Token>>> {
    user_tokens(&app).await.map(Json)
}

/// Makes a token.
#[utoipa::path(post, path = "/tokens", params(towline_api::Scope), request_body = NewToken, responses((status = CREATED, body = Token), (status = "4XX", body = Failure)))]
pub async fn create_token(
    State(app): Shared,
    Query(scope): Query<towline_api::Scope>,
    Json(request): Json<NewToken>,
) -> Result<(StatusCode, Json<Token>)> {
    let service = match &request.endpoint {
        Some(service) => Some(super::find(&app, service, scope.project.as_deref()).await.map_err(Error::into_invalid)?),
        None => None,
    };
    if let Some(run) =
        service.as_ref().filter(|run| matches!(run.endpoint, Some((towline_core::service::Protocol::Tcp, _))))
    {
        return Err(Error::Invalid(format!(
            "{} speaks plain TCP, which has no place for a token; give its program a password",
            run.label()
        )));
    } else if let Some(run) = service.as_ref().filter(|run| run.serving.is_none()) {
        return Err(Error::Invalid(format!("{} is not a service; `towline ps` lists those", run.label())));
    }
    let numbered = |run: &towline_core::Run| towline_core::name::member_name(&run.name, fastrand::u32(1000..10_000));
    let name = request.name.clone().or(service.as_ref().map(numbered)).unwrap_or_default();
    let holder = service.map_or(Holder::User(name.clone()), |run| Holder::Endpoint {
        name: name.clone(),
        project: run.project,
        service: run.name,
    });
    check_name(&name)?;
    let _changing = app.fleet.changing.lock().await;
    if user_tokens(&app).await?.iter().any(|token| token.name == name) {
        return Err(Error::Conflict(format!("there is a token `{name}` already; delete it, or choose another name")));
    }
    let (token, secret) = auth::issue(&app, holder, lifetime(&request)?).await?;
    Ok((StatusCode::CREATED, Json(shown(name, &token, Some(secret)))))
}

/// Revokes a token.
#[utoipa::path(delete, path = "/tokens/{name}", params(("name" = String, Path)), responses((status = NO_CONTENT), (status = "4XX", body = Failure)))]
pub async fn delete_token(State(app): Shared, Path(name): Path<String>) -> Result<StatusCode> {
    let missing = Error::NotFound(format!("there is no token {}; `towline tokens list` shows them", quoted(&name)));
    let token = app
        .store
        .tokens()
        .await?
        .into_iter()
        .find(|token| token.name() == Some(&name) && !auth::has_expired(token))
        .ok_or(missing)?;
    auth::revoke(&app, &token.holder).await.map(|_| StatusCode::NO_CONTENT)
}

/// Makes a code with which one machine can join a dedicated target.
#[utoipa::path(
    post, path = "/targets/{target}/registration-codes", params(("target" = String, Path)), request_body = NewToken,
    responses((status = CREATED, body = Token), (status = "4XX", body = Failure))
)]
pub async fn create_code(
    State(app): Shared,
    Path(target): Path<String>,
    Json(request): Json<NewToken>,
) -> Result<(StatusCode, Json<Token>)> {
    let target = app.fleet.find(&target)?;
    let name = target.settings.name;
    if target.settings.kind != TargetType::Dedicated {
        return Err(Error::Invalid(format!(
            "`{name}` is of type {}; agents join only dedicated targets",
            target.settings.kind
        )));
    } else if app.url.is_none() {
        return Err(Error::Conflict(
            "no agent could reach this server; restart it with `towline server start --listen 0.0.0.0:7433`".into(),
        ));
    }
    let (token, secret) =
        auth::issue(&app, Holder::Code(target.id), lifetime(&request)?.or(Some(CODE_LIFETIME))).await?;
    Ok((StatusCode::CREATED, Json(shown(name, &token, Some(secret)))))
}
