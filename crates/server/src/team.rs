//! The users, projects, tokens and webhooks. They are held in memory, so that a request costs no query.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use towline_core::team::{Project, User};
use towline_store::{Holder, Named, Result, Store, Token, Webhook};

use crate::auth::{Caller, has_expired};

#[derive(Default)]
pub struct Roster {
    pub users: BTreeMap<String, User>,
    pub projects: BTreeMap<String, Project>,
    pub webhooks: BTreeMap<String, Webhook>,
    /// By hash.
    tokens: HashMap<String, Token>,
}

/// A kind of record in the roster.
pub trait Listed: Named + Sized {
    fn among(roster: &mut Roster) -> &mut BTreeMap<String, Self>;
}

macro_rules! listed {
    ($($record:ty => $field:ident),+) => {$(
        impl Listed for $record {
            fn among(roster: &mut Roster) -> &mut BTreeMap<String, Self> {
                &mut roster.$field
            }
        }
    )+};
}

listed!(User => users, Project => projects, Webhook => webhooks);

pub struct Team {
    store: Arc<Store>,
    roster: RwLock<Roster>,
    /// The account that the server runs as.
    own_user: User,
    /// Held from looking at the roster until the change that follows from that.
    pub changing: tokio::sync::Mutex<()>,
}

async fn load<T: Named>(store: &Store) -> Result<BTreeMap<String, T>> {
    Ok(store.all::<T>().await?.into_iter().map(|record| (record.name().into(), record)).collect())
}

impl Team {
    pub async fn load(store: Arc<Store>) -> Result<Self> {
        let roster = Roster {
            users: load(&store).await?,
            projects: load(&store).await?,
            webhooks: load(&store).await?,
            tokens: store.tokens().await?.into_iter().map(|token| (token.hash.clone(), token)).collect(),
        };
        let account = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten();
        let name = account.map_or("admin".into(), |user| towline_core::name::slug(&user.name));
        let own_user = User { name, is_admin: true, ..User::default() };
        let team = Self { store, roster: RwLock::new(roster), own_user, changing: tokio::sync::Mutex::default() };
        // While a personal daemon is away, another account can take its port, and read what the browser keeps for it.
        team.revoke(|token| token.holder == Holder::Session { of: None }).await?;
        Ok(team)
    }

    pub fn roster(&self) -> RwLockReadGuard<'_, Roster> {
        self.roster.read().expect("no holder panics")
    }

    fn edit(&self) -> RwLockWriteGuard<'_, Roster> {
        self.roster.write().expect("no holder panics")
    }

    pub async fn put<T: Listed>(&self, record: T) -> Result<()> {
        self.store.put(&record).await?;
        T::among(&mut self.edit()).insert(record.name().into(), record);
        Ok(())
    }

    pub async fn delete<T: Listed>(&self, name: &str) -> Result<()> {
        self.store.delete::<T>(name).await?;
        T::among(&mut self.edit()).remove(name);
        Ok(())
    }

    pub fn own_user(&self) -> Caller {
        Caller::new(self.own_user.clone(), None)
    }

    /// Those that work, oldest first.
    pub fn tokens(&self) -> Vec<Token> {
        let mut tokens: Vec<Token> =
            self.roster().tokens.values().filter(|token| !has_expired(token)).cloned().collect();
        tokens.sort_by_key(|token| token.created_at);
        tokens
    }

    /// None unless it works.
    pub fn token(&self, hash: &str) -> Option<Token> {
        let token = self.roster().tokens.get(hash).filter(|token| !has_expired(token))?.clone();
        match &token.holder {
            Holder::Session { of: Some(behind) } => self.token(behind).map(|_| token),
            _ => Some(token),
        }
    }

    /// None for the tokens of agents and endpoints.
    pub fn caller(&self, token: &Token) -> Option<Caller> {
        let user = match &token.holder {
            Holder::Admin(name) => User { name: name.clone(), is_admin: true, ..User::default() },
            Holder::Service { name, project, role } => {
                User { name: name.clone(), roles: [(project.clone(), *role)].into(), ..User::default() }
            }
            Holder::Personal { user, .. } => self.roster().users.get(user)?.clone(),
            Holder::Session { of: None } => return Some(self.own_user()),
            Holder::Session { of: Some(behind) } => return self.caller(&self.token(behind)?),
            Holder::Code(_) | Holder::Agent(_) | Holder::Endpoint { .. } => return None,
        };
        Some(Caller::new(user, Some(token.clone())))
    }

    pub async fn add_token(&self, token: Token) -> Result<()> {
        self.revoke(|_| false).await?;
        self.store.add_token(&token).await?;
        self.edit().tokens.insert(token.hash.clone(), token);
        Ok(())
    }

    /// Says whether there were any, to exactly one of the callers that race for one. Expired tokens go too.
    pub async fn revoke(&self, is_meant: impl Fn(&Token) -> bool) -> Result<bool> {
        let doomed: Vec<Token> =
            self.roster().tokens.values().filter(|token| is_meant(token) || has_expired(token)).cloned().collect();
        let mut any = false;
        for token in doomed {
            any |= self.store.remove_token(&token.hash).await? && is_meant(&token);
            self.edit().tokens.remove(&token.hash);
        }
        Ok(any)
    }
}
