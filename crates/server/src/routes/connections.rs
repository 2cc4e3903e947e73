//! Routes about the outside services that can be connected.

use axum::{
    Json,
    extract::{Query, State},
    http::StatusCode,
};
use serde_json::{Value, json};
use towline_api::{Failure, Provider, SecretScope, Tested};
use towline_core::{cloud::CATALOGUE, team::Role, wandb, words::root_cause};
use towline_store::Scope;

use super::{Shared, secrets};
use crate::{
    auth::Caller,
    error::{Error, Result},
    webhooks::outside_client,
};

const WANDB_API: &str = "https://api.wandb.ai";

/// A refusal is a verdict. Silence, a failure of the service and a request to slow down are none.
pub fn tested(result: reqwest::Result<String>) -> Tested {
    let is_refusal = |status: StatusCode| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS;
    let (state, detail) = match result.map_err(reqwest::Error::without_url) {
        Ok(detail) => ("valid", detail),
        Err(error) => (if error.status().is_some_and(is_refusal) { "invalid" } else { "unknown" }, root_cause(&error)),
    };
    Tested { state: state.into(), detail }
}

/// Lists the clouds, and then Weights & Biases.
#[utoipa::path(get, path = "/providers", operation_id = "providers", responses((status = OK, body = Vec<Provider>), (status = "4XX", body = Failure)))]
pub async fn providers() -> Json<Vec<Provider>> {
    let clouds = CATALOGUE.iter().map(|traits| Provider {
        name: traits.kind.to_string(),
        title: traits.kind.title().into(),
        fields: towline_providers::fields(traits.kind).iter().map(|field| (*field).into()).collect(),
        variable: traits.key_variable.map(Into::into),
        from_environment: traits.key_variable.and_then(std::env::var_os).is_some_and(|key| !key.is_empty()),
    });
    // A job gets this key from its caller or from the secrets, and never from the server's own variables.
    let tracking = Provider {
        name: "wandb".into(),
        title: "Weights & Biases".into(),
        variable: Some(wandb::KEY.into()),
        ..Provider::default()
    };
    Json(clouds.chain([tracking]).collect())
}

/// Asks Weights & Biases whose key a project or a target has.
#[utoipa::path(post, path = "/wandb/test", operation_id = "test_wandb", params(SecretScope), responses((status = OK, body = Tested), (status = "4XX", body = Failure)))]
pub async fn test_wandb(State(app): Shared, caller: Caller, Query(query): Query<SecretScope>) -> Result<Json<Tested>> {
    let scope = secrets::scope(&app, &caller, query, Role::Member)?;
    let missing = || Error::NotFound(format!("{scope} has no secret `{}`; set that first", wandb::KEY));
    let key = app.store.secrets(&scope).await?.remove(wandb::KEY).ok_or_else(missing)?;
    let own = if let Scope::Target(name) = &scope {
        app.fleet.settings(name).and_then(|target| target.wandb.base_url)
    } else {
        None
    };
    let base = own.or(std::env::var("WANDB_BASE_URL").ok()).unwrap_or(WANDB_API.into());
    let asked = async {
        let request = outside_client()?
            .post(format!("{}/graphql", base.trim_end_matches('/')))
            .basic_auth("api", Some(key.trim()));
        request
            .json(&json!({"query": "query Viewer { viewer { id entity username } }"}))
            .send()
            .await?
            .error_for_status()?
            .json::<Value>()
            .await
    };
    Ok(Json(
        match asked.await.map(|mut reply| reply.pointer_mut("/data/viewer").map(Value::take).unwrap_or_default()) {
            Ok(Value::Null) => {
                Tested { state: "invalid".into(), detail: "Weights & Biases does not know this key".into() }
            }
            viewer => tested(viewer.map(|viewer| {
                format!(
                    "it is the key of {}",
                    viewer["username"].as_str().or(viewer["entity"].as_str()).unwrap_or("an account")
                )
            })),
        },
    ))
}
