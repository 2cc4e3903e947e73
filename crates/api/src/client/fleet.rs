//! The routes about targets, nodes, secrets and tokens.

use reqwest::Method;

use super::{Client, Result, json, send};
use crate::{
    Force, Join, Joined, NewToken, Node, NodeChange, Secret, SecretScope, SecretValues, Target, TargetSettings, Token,
};

impl Client {
    pub async fn targets(&self) -> Result<Vec<Target>> {
        json(self.request(Method::GET, &["targets"])).await
    }

    pub async fn target(&self, target: &str) -> Result<Target> {
        json(self.request(Method::GET, &["targets", target])).await
    }

    pub async fn create_target(&self, settings: &TargetSettings) -> Result<Target> {
        json(self.request(Method::POST, &["targets"]).json(settings)).await
    }

    pub async fn update_target(&self, target: &str, settings: &TargetSettings) -> Result<Target> {
        json(self.request(Method::PATCH, &["targets", target]).json(settings)).await
    }

    pub async fn put_target(&self, target: &str, settings: &TargetSettings) -> Result<Target> {
        json(self.request(Method::PUT, &["targets", target]).json(settings)).await
    }

    pub async fn delete_target(&self, target: &str, force: bool) -> Result<Target> {
        json(self.request(Method::DELETE, &["targets", target]).query(&Force { force: Some(force) })).await
    }

    pub async fn test_target(&self, target: &str) -> Result<Vec<Node>> {
        json(self.request(Method::POST, &["targets", target, "test"])).await
    }

    pub async fn create_code(&self, target: &str, code: &NewToken) -> Result<Token> {
        json(self.request(Method::POST, &["targets", target, "registration-codes"]).json(code)).await
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        json(self.request(Method::GET, &["nodes"])).await
    }

    pub async fn change_node(&self, node: &str, change: &NodeChange) -> Result<Node> {
        json(self.request(Method::PATCH, &["nodes", node]).json(change)).await
    }

    pub async fn remove_node(&self, node: &str, force: bool) -> Result<Node> {
        json(self.request(Method::DELETE, &["nodes", node]).query(&Force { force: Some(force) })).await
    }

    pub async fn secrets(&self, scope: &SecretScope) -> Result<Vec<Secret>> {
        json(self.request(Method::GET, &["secrets"]).query(scope)).await
    }

    pub async fn set_secrets(&self, scope: &SecretScope, values: &SecretValues) -> Result<()> {
        send(self.request(Method::PUT, &["secrets"]).query(scope).json(values)).await.map(drop)
    }

    pub async fn delete_secret(&self, scope: &SecretScope, name: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["secrets", name]).query(scope)).await.map(drop)
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        json(self.request(Method::GET, &["tokens"])).await
    }

    pub async fn create_token(&self, token: &NewToken) -> Result<Token> {
        json(self.request(Method::POST, &["tokens"]).json(token)).await
    }

    pub async fn delete_token(&self, name: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["tokens", name])).await.map(drop)
    }

    /// The client's token must be a registration code.
    pub async fn join(&self, join: &Join) -> Result<Joined> {
        json(self.request(Method::POST, &["agent", "join"]).json(join)).await
    }
}
