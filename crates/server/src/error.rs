//! Refusals and failures, as replies.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use towline_api::Failure;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{self:?}")]
pub enum Error {
    Invalid(String),
    Unauthorized(String),
    Forbidden(String),
    /// The client is to upload it, and to try again.
    MissingSnapshot,
    /// The client is to show the price, and to ask.
    Unconfirmed,
    NotFound(String),
    Conflict(String),
    TooMany(String),
    /// Worth trying again.
    Unavailable(String),
    Internal(String),
}

impl Error {
    /// For something that a request's body names, where the route itself was found.
    pub fn into_invalid(self) -> Self {
        if let Self::NotFound(message) = self { Self::Invalid(message) } else { self }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<towline_store::Error> for Error {
    fn from(error: towline_store::Error) -> Self {
        tracing::error!("{error}");
        match error {
            towline_store::Error::Taken(_) | towline_store::Error::Replaced => Self::Unavailable(error.to_string()),
            _ => Self::Internal(error.to_string()),
        }
    }
}

impl From<towline_core::BadValue> for Error {
    fn from(error: towline_core::BadValue) -> Self {
        Self::Invalid(error.0)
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
            Self::Unauthorized(message) => (StatusCode::UNAUTHORIZED, "unauthorized", message),
            Self::Forbidden(message) => (StatusCode::FORBIDDEN, "forbidden", message),
            Self::MissingSnapshot => {
                (StatusCode::CONFLICT, "missing_snapshot", "the snapshot is not here; upload it first".into())
            }
            Self::Unconfirmed => (
                StatusCode::CONFLICT,
                towline_api::UNCONFIRMED,
                "this run may rent machines; get its plan, and send the quote's `max_price` as `agreed_price`".into(),
            ),
            Self::NotFound(message) => (StatusCode::NOT_FOUND, "not_found", message),
            Self::Conflict(message) => (StatusCode::CONFLICT, "conflict", message),
            Self::TooMany(message) => (StatusCode::TOO_MANY_REQUESTS, "unavailable", message),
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
