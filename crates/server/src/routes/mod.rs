//! The HTTP API. The OpenAPI document is made from the same list that the router is.

mod accept;
mod access;
mod agents;
mod clouds;
mod credentials;
mod files;
mod nodes;
mod parcels;
mod pools;
mod quotas;
mod runs;
mod services;
mod streams;
mod submit;
mod system;
mod targets;

use std::sync::{Arc, LazyLock};

pub use agents::Undialled;
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRequestParts, Path, Query},
    http::{StatusCode, Uri, header::CONTENT_TYPE, request::Parts},
    middleware::map_response,
    response::{IntoResponse, Response},
    routing::get,
};
use towline_api::{Failure, PREFIX, Scope, VERSION};
use towline_core::{
    Run,
    job::DEFAULT_PROJECT,
    words::{list, quoted},
};
use towline_store::Lookup;
use utoipa::{
    IntoParams,
    openapi::{
        Info, OpenApi,
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    App,
    error::{Error, Result},
};

/// A job file of the largest size, with room for its escapes and the caller's variables.
const MAX_BODY: usize = 8 << 20;

type Shared = axum::extract::State<Arc<App>>;

fn documented() -> OpenApiRouter<Arc<App>> {
    let api = OpenApiRouter::new()
        .routes(routes!(runs::list, submit::submit))
        .routes(routes!(submit::plan))
        .routes(routes!(runs::show, runs::remove))
        .routes(routes!(runs::job))
        .routes(routes!(runs::events))
        .routes(routes!(runs::why))
        .routes(routes!(runs::wait))
        .routes(routes!(runs::logs))
        .routes(routes!(runs::cancel))
        .routes(routes!(runs::retry))
        .routes(routes!(runs::cancel_many))
        .routes(routes!(services::scale))
        .routes(routes!(services::notebook))
        .routes(routes!(streams::exec))
        .routes(routes!(streams::port))
        .routes(routes!(streams::history))
        .routes(routes!(streams::latest))
        .routes(routes!(files::outputs))
        .routes(routes!(files::output))
        .routes(routes!(files::begin))
        .routes(routes!(files::finish))
        .routes(routes!(files::collect_garbage))
        .routes(routes!(targets::list, targets::create))
        .routes(routes!(targets::show, targets::put, targets::update, targets::delete))
        .routes(routes!(targets::test))
        .routes(routes!(files::put_result))
        .routes(routes!(nodes::list))
        .routes(routes!(nodes::change, nodes::remove))
        .routes(routes!(pools::label))
        .routes(routes!(pools::list))
        .routes(routes!(pools::put, pools::delete))
        .routes(routes!(quotas::list))
        .routes(routes!(quotas::put, quotas::delete))
        .routes(routes!(clouds::offers))
        .routes(routes!(clouds::images))
        .routes(routes!(clouds::instances))
        .routes(routes!(clouds::terminate))
        .routes(routes!(clouds::reconcile))
        .routes(routes!(clouds::cost))
        .routes(routes!(credentials::list_all))
        .routes(routes!(credentials::put, credentials::remove))
        .routes(routes!(credentials::test))
        .routes(routes!(access::create_code))
        .routes(routes!(access::secrets, access::set_secrets))
        .routes(routes!(access::delete_secret))
        .routes(routes!(access::tokens, access::create_token))
        .routes(routes!(access::delete_token))
        .routes(routes!(agents::join))
        .routes(routes!(agents::control))
        .routes(routes!(agents::stream))
        .routes(routes!(parcels::fetch, parcels::bring))
        .routes(routes!(system::server))
        .routes(routes!(system::stop));
    OpenApiRouter::new().nest(PREFIX, api).routes(routes!(system::health))
}

pub fn router(app: Arc<App>) -> Router {
    static DOCUMENT: LazyLock<OpenApi> = LazyLock::new(|| {
        let mut document = documented().into_openapi();
        document.info = Info::new("Towline", VERSION);
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        document.components.get_or_insert_default().add_security_scheme("token", bearer);
        document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
        document
    });
    let unknown = |uri: Uri| async move {
        Error::NotFound(format!("Towline {VERSION} has no route {}; see {PREFIX}/openapi.json", uri.path()))
    };
    Router::from(documented())
        .route(&format!("{PREFIX}/openapi.json"), get(|| async { Json(&*DOCUMENT) }))
        .fallback(unknown)
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(map_response(as_failure))
        .with_state(app)
}

/// The framework refuses a malformed request in plain text. This gives those the same body as all other refusals.
async fn as_failure(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error() || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), MAX_BODY).await.unwrap_or_default();
    let message = match status {
        StatusCode::PAYLOAD_TOO_LARGE => format!("the request is larger than {} MiB", MAX_BODY >> 20),
        _ if text.is_empty() => status.to_string(),
        _ => String::from_utf8_lossy(&text).into_owned(),
    };
    (status, Json(Failure { error: "invalid".into(), message })).into_response()
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only documents what `Named` reads")]
struct RunPath {
    /// An id, a name, or the start of an id.
    run: String,
}

/// The run that the path names.
struct Named(Run);

impl FromRequestParts<Arc<App>> for Named {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let Path(reference) =
            Path::<String>::from_request_parts(parts, app).await.map_err(|error| Error::Invalid(error.body_text()))?;
        let Query(scope) =
            Query::<Scope>::try_from_uri(&parts.uri).map_err(|error| Error::Invalid(error.body_text()))?;
        find(app, &reference, scope.project.as_deref()).await.map(Self)
    }
}

async fn find(app: &App, reference: &str, project: Option<&str>) -> Result<Run> {
    let project = project.unwrap_or(DEFAULT_PROJECT);
    match app.store.find(reference, project).await? {
        Lookup::Found(run) => Ok(*run),
        Lookup::Ambiguous(runs) => Err(Error::Invalid(format!(
            "{} could be {}; give more of the id",
            quoted(reference),
            list(runs.iter().map(Run::label), "or")
        ))),
        Lookup::Missing => {
            let place =
                if project == DEFAULT_PROJECT { String::new() } else { format!(" in project {}", quoted(project)) };
            let name = reference.to_owned();
            let elsewhere = app
                .controller
                .look(move |board| board.unfinished().find(|run| run.name == name).map(|run| run.project.clone()));
            let cure = elsewhere
                .await?
                .map_or("`towline ps --all` lists them".into(), |other| format!("add `--project {other}`"));
            Err(Error::NotFound(format!("there is no run {}{place}; {cure}", quoted(reference))))
        }
    }
}
