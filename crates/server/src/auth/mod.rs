//! Who calls, and what they may do. The Unix socket belongs to the server's own user; on a port, a token says.

mod audit;
mod gate;
mod lockout;
pub mod passes;
mod rules;
mod tokens;

use std::sync::{Arc, Mutex};

use axum::{extract::FromRequestParts, http::request::Parts};
pub use gate::{Door, Peer, guard};
pub use lockout::Lockout;
pub use tokens::{ADMIN_TOKEN, has_expired, has_token, hash, issue, random_word, write_admin_token};
use towline_core::{
    Run,
    job::DEFAULT_PROJECT,
    team::{Role, User},
    words::quoted,
};
use towline_protocol::locked;
use towline_store::Token;

use crate::error::{Error, Result};

/// A user, or a service token that stands as one.
#[derive(Clone)]
pub struct Caller {
    user: User,
    /// None for the server's own user. For a session, the token behind it.
    pub token: Option<Token>,
    /// It came over the Unix socket, so it shares the server's files.
    pub is_here: bool,
    /// What the audit log is to say that the request was about.
    subject: Arc<Mutex<String>>,
}

impl std::ops::Deref for Caller {
    type Target = User;

    fn deref(&self) -> &User {
        &self.user
    }
}

impl Caller {
    pub fn new(user: User, token: Option<Token>) -> Self {
        Self { user, token, is_here: false, subject: Arc::default() }
    }

    /// The user whose personal token it has.
    pub fn account(&self) -> Option<&str> {
        self.token.as_ref()?.user()
    }

    pub fn note(&self, subject: impl Into<String>) {
        *locked(&self.subject) = subject.into();
    }

    pub fn must_be(&self, role: Role, project: &str) -> Result<()> {
        let cure = if project == DEFAULT_PROJECT { "add `--project`, or ask" } else { "ask" };
        let refusal = || {
            let (name, project) = (&self.name, quoted(project));
            Error::Forbidden(format!("`{name}` is no {role} of the project {project}; {cure} an admin to change that"))
        };
        self.is(role, project).then_some(()).ok_or_else(refusal)
    }

    pub fn must_be_admin(&self) -> Result<()> {
        let refusal = || Error::Forbidden(format!("only an admin may do this, and `{}` is none", self.name));
        self.is_admin.then_some(()).ok_or_else(refusal)
    }

    /// Whoever gets inside a run has what its submitter gave it.
    pub fn must_own(&self, run: &Run) -> Result<()> {
        let refusal = || Error::Forbidden(format!("only its submitter or an admin may get inside {}", run.label()));
        let is_own = self.is_admin || run.summary.user.as_ref() == Some(&self.name);
        self.must_be(Role::Member, &run.project).and(is_own.then_some(()).ok_or_else(refusal))
    }

    /// The projects that a listing covers. None for all.
    pub fn projects(&self, asked: Option<String>) -> Option<Vec<String>> {
        match asked {
            Some(project) => Some(Vec::from_iter(self.sees(&project).then_some(project))),
            None => (!self.is_admin).then(|| self.roles.keys().cloned().collect()),
        }
    }

    pub fn sees_target(&self, target: &towline_core::target::Settings) -> bool {
        self.is_admin || self.roles.keys().any(|project| target.is_open_to(project))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| Error::Forbidden("this route is for users".into()))
    }
}
