//! Routes about tokens and registration codes.

use axum::{
    Json,
    extract::{Path, Query},
    http::StatusCode,
};
use towline_api::{Failure, NewToken, Owner, Scope, Token};
use towline_core::{
    BadValue, Period,
    job::service::Protocol,
    team::Role,
    value::{
        name::{check_name, member_name},
        words::{list as listed, quoted},
    },
};
use towline_store::Holder;

use super::{Created, Shared, projects, users};
use crate::{
    App,
    auth::{self, Caller},
    error::{Error, Result},
    now,
};

const CODE_LIFETIME: Period = Period::seconds(3600);
const MOST_TOKENS: usize = 10_000;
const MOST_PERSONAL_TOKENS: usize = 100;

fn lifetime(request: &NewToken) -> Result<Option<Period>, BadValue> {
    request.expires_in.as_deref().map(str::parse).transpose()
}

pub fn shown(token: &towline_store::Token, secret: Option<String>) -> Token {
    let (endpoint, role, project) = match &token.holder {
        Holder::Endpoint { project, service, .. } => {
            (Some(format!("{project}/{service}")), None, Some(project.clone()))
        }
        Holder::Service { project, role, .. } => (None, Some(role.to_string()), Some(project.clone())),
        Holder::Admin(_) => (None, Some("admin".into()), None),
        _ => (None, None, None),
    };
    let (name, user) = (token.name().unwrap_or_default().into(), token.user().map(Into::into));
    Token { name, endpoint, user, role, project, secret, created_at: token.created_at, expires_at: token.expires_at }
}

/// Their own, and those for the endpoints of their projects.
fn manages(caller: &Caller, token: &towline_store::Token) -> bool {
    match &token.holder {
        Holder::Personal { user, .. } => caller.is_admin || caller.account() == Some(user),
        Holder::Endpoint { project, .. } => caller.is(Role::Member, project),
        _ => caller.is_admin && token.name().is_some(),
    }
}

/// Lists the tokens that the caller may revoke, without their secrets.
#[utoipa::path(get, path = "/tokens", operation_id = "tokens", responses((status = OK, body = Vec<Token>), (status = "4XX", body = Failure)))]
pub async fn list(app: Shared, caller: Caller) -> Json<Vec<Token>> {
    Json(app.team.tokens(|token| manages(&caller, token)).iter().map(|token| shown(token, None)).collect())
}

async fn for_endpoint(app: &App, caller: &Caller, service: &str, name: Option<String>, scope: Scope) -> Result<Holder> {
    let run = super::find(app, caller, service, scope.project.as_deref()).await.map_err(Error::into_invalid)?;
    caller.must_be(Role::Member, &run.project)?;
    if matches!(run.endpoint, Some((Protocol::Tcp, _))) {
        let why = "speaks plain TCP, which has no place for a token; members reach it with `towline port-forward`";
        return Err(Error::Invalid(format!("{} {why}", run.label())));
    } else if run.serving.is_none() {
        return Err(Error::Invalid(format!("{} is not a service; `towline ps` lists those", run.label())));
    }
    let name = name.unwrap_or_else(|| member_name(&run.name, fastrand::u32(1000..10_000)));
    Ok(Holder::Endpoint { name, project: run.project, service: run.name, maker: caller.account().map(Into::into) })
}

async fn holder(app: &App, caller: &Caller, request: &NewToken, scope: Scope) -> Result<Holder> {
    let name = request.name.clone().unwrap_or_default();
    Ok(match (&request.endpoint, &request.role, request.user.as_deref()) {
        (Some(service), None, None) => for_endpoint(app, caller, service, request.name.clone(), scope).await?,
        (None, None, user) if let Some(user) = user.or(caller.account()) => {
            if caller.account() != Some(user) {
                caller.must_be_admin()?;
            }
            Holder::Personal { name, user: users::find(app, user).map_err(Error::into_invalid)?.name }
        }
        (None, role, None) => {
            caller.must_be_admin()?;
            if app.team.roster().users.contains_key(&name) {
                return Err(Error::Conflict(format!(
                    "`{name}` is a user; add `--user {name}` for a token of theirs, or choose another name"
                )));
            }
            match role.as_deref().filter(|role| !role.eq_ignore_ascii_case("admin")) {
                Some(role) => {
                    let project = scope.project.unwrap_or(caller.default_project().into());
                    projects::must_exist(app, &project).await?;
                    Holder::Service { name, project, role: role.parse()? }
                }
                None => Holder::Admin(name),
            }
        }
        _ => return Err(Error::Invalid("a token is for an endpoint, a role or a user; give one of them".into())),
    })
}

/// Makes a token. One that an admin's service token makes is like that, unless the request says otherwise.
#[utoipa::path(post, path = "/tokens", operation_id = "create_token", params(Scope), request_body = NewToken, responses((status = CREATED, body = Token), (status = "4XX", body = Failure)))]
pub async fn create(
    app: Shared,
    caller: Caller,
    Query(scope): Query<Scope>,
    Json(request): Json<NewToken>,
) -> Result<Created<Token>> {
    let _changing = app.team.changing.lock().await;
    caller.note(request.name.clone().unwrap_or_default());
    let holder = holder(&app, &caller, &request, scope).await?;
    let draft = towline_store::Token { hash: String::new(), holder, created_at: now(), expires_at: None };
    let Token { name, user, role, project, .. } = shown(&draft, None);
    check_name(&name)?;
    caller.note([Some(name.clone()), user.clone(), role, project].into_iter().flatten().collect::<Vec<_>>().join(" "));
    app.team.forget_expired().await?;
    let most = if user.is_some() { MOST_PERSONAL_TOKENS } else { MOST_TOKENS };
    if app.team.roster().count_named(user.as_deref()) >= most {
        return Err(Error::Conflict("there are as many tokens as there may be; delete some".into()));
    } else if app.team.roster().named(user.as_deref(), &name).is_some() {
        return Err(Error::Conflict(format!("there is a token `{name}` already; delete it, or choose another name")));
    }
    // A token that is to expire does not get round that by making another.
    let left = caller.token.as_ref().filter(|_| !caller.is_admin).and_then(|own| Some(own.expires_at?.since(now())));
    let (token, secret) = auth::issue(&app, draft.holder, lifetime(&request)?.into_iter().chain(left).min()).await?;
    Ok(Created(shown(&token, Some(secret))))
}

/// Revokes a token. A name that several have needs `user` or `service`, and so does another user's token.
#[utoipa::path(delete, path = "/tokens/{name}", operation_id = "delete_token", params(("name" = String, Path), Owner), responses((status = NO_CONTENT), (status = "4XX", body = Failure)))]
pub async fn delete(
    app: Shared,
    caller: Caller,
    Path(name): Path<String>,
    Query(owner): Query<Owner>,
) -> Result<StatusCode> {
    let (user, is_service) = (owner.user.as_deref(), owner.service == Some(true));
    let named = app.team.tokens(|token| {
        let is_owners = user.is_none_or(|user| token.user() == Some(user)) && !(is_service && token.user().is_some());
        token.name() == Some(&name) && is_owners && manages(&caller, token)
    });
    let flag =
        |token: &towline_store::Token| token.user().map_or("`--service`".into(), |user| format!("`--user {user}`"));
    let cure = format!("say which with {}", listed(named.iter().take(10).map(flag), "or"));
    let found = match &named[..] {
        [one] if user.is_some() || one.user().is_none_or(|user| caller.account() == Some(user)) => one,
        [] => {
            let name = quoted(&name);
            return Err(Error::NotFound(format!("there is no token {name}; `towline tokens list` shows them")));
        }
        [_] => return Err(Error::NotFound(format!("there is no token `{name}` but another user's; {cure}"))),
        _ => return Err(Error::Conflict(format!("{} tokens are called `{name}`; {cure}", named.len()))),
    };
    caller.note(format!("{name} {}", found.user().unwrap_or_default()).trim());
    app.team.revoke_one(&found.hash).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Makes a code with which one machine can join a dedicated target.
#[utoipa::path(
    post, path = "/targets/{target}/registration-codes", params(("target" = String, Path)), request_body = NewToken,
    responses((status = CREATED, body = Token), (status = "4XX", body = Failure))
)]
pub async fn create_code(
    app: Shared,
    Path(target): Path<String>,
    Json(code): Json<NewToken>,
) -> Result<Created<Token>> {
    let target = app.fleet.find(&target)?;
    let name = &target.settings.name;
    if !target.settings.can().takes_agents {
        let kind = target.settings.kind();
        return Err(Error::Invalid(format!("`{name}` is of type {kind}; agents join only dedicated targets")));
    } else if app.url.is_none() {
        return Err(Error::Conflict(
            "no agent could reach this server; run `towline server stop`, and then `towline server start --listen 0.0.0.0:7433`".into(),
        ));
    }
    let (token, secret) = auth::issue(&app, Holder::Code(target.id), lifetime(&code)?.or(Some(CODE_LIFETIME))).await?;
    Ok(Created(Token { name: name.clone(), ..shown(&token, Some(secret)) }))
}
