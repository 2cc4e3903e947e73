//! Refusals and failures, as replies.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use towline_api::Failure;

#[derive(Clone, Debug)]
pub enum Error {
    Invalid(String),
    NotFound(String),
    Conflict(String),
    /// Worth trying again.
    Unavailable(String),
    Internal(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<towline_store::Error> for Error {
    fn from(error: towline_store::Error) -> Self {
        tracing::error!("{error}");
        Self::Internal(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        tracing::error!("{error}");
        Self::Internal(error.to_string())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, error, message) = match self {
            Self::Invalid(message) => (StatusCode::BAD_REQUEST, "invalid", message),
            Self::NotFound(message) => (StatusCode::NOT_FOUND, "not_found", message),
            Self::Conflict(message) => (StatusCode::CONFLICT, "conflict", message),
            Self::Unavailable(message) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", message),
            Self::Internal(message) => (StatusCode::INTERNAL_SERVER_ERROR, "internal", message),
        };
        (status, Json(Failure { error: error.into(), message })).into_response()
    }
}

/// Runs file work off the threads that serve requests.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Internal(error.to_string()))?
}
