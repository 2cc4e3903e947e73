//! `users`, `projects`, `whoami`, `webhooks` and `audit`.

use std::collections::BTreeMap;

use towline_api::{AuditQuery, Deed, NewWebhook, PAGE, Project, ProjectChange, User, UserChange, Webhook};
use towline_core::{
    team::{BudgetState, Role, Validity},
    value::money::Usd,
};

use super::{Exit, access::read_hidden};
use crate::{
    args::{AuditArgs, Global, ProjectFlags, ProjectsCommand, Rights, UsersCommand, WebhooksCommand},
    connection::Connection,
    output::{self, cells, moment, plain},
};

/// `vision, speech (viewer)`
fn roles(roles: &BTreeMap<String, String>) -> String {
    let one = |(name, role): (&String, &String)| {
        if role == Role::Member.as_str() { name.clone() } else { format!("{name} ({role})") }
    };
    output::join(roles.iter().map(one), ", ")
}

fn rights(is_admin: bool, own: &BTreeMap<String, String>) -> String {
    match own.len() {
        _ if is_admin => "all, as an admin".into(),
        0 => "none".into(),
        _ => roles(own),
    }
}

fn user_change(
    name: &str,
    Rights { admin, member, viewer, high_priority, weight, account }: Rights,
    remove: Vec<String>,
) -> UserChange {
    let each = [(None, remove), (Some(Role::Viewer), viewer), (Some(Role::Member), member)].into_iter();
    let roles = each.flat_map(|(role, projects)| {
        projects.into_iter().map(move |project| (project, role.map(|role| role.to_string())))
    });
    UserChange { name: Some(name.into()), admin, high_priority, weight, account, roles: roles.collect() }
}

pub async fn users(connection: &Connection, command: UsersCommand, json: bool) -> Exit {
    match command {
        UsersCommand::Create { name, rights } => {
            let new = user_change(&name, rights, Vec::new());
            let user = connection.call_once(async |client| client.create_user(&new).await).await?;
            output::json_or(json, &user, || output::print(user.token.as_deref().unwrap_or_default()));
            let url = connection.remote.clone().or(connection.client.server().await?.url);
            // A token names its server's certificate, and there is none yet.
            let no_port = || {
                format!(
                    "this server has no port yet; after `towline server stop` and `towline server start --listen 0.0.0.0:7433`, \
                 give them a new token with `towline tokens create {name}-laptop --user {name}`"
                )
            };
            output::say(url.map_or_else(no_port, |url| {
                format!("made `{name}`, who logs in with this token and `towline login {url}`")
            }));
            if !user.admin && user.roles.is_empty() {
                let cure = format!("give one with `towline users update {name} --member default`");
                output::warn(format!("`{name}` has no project; {cure}"));
            }
        }
        UsersCommand::Update { name, rights: new, remove } => {
            let change = user_change(&name, new, remove);
            let user = connection.call(async |client| client.change_user(&name, &change).await).await?;
            output::json_or_say(json, &user, format!("the projects of `{name}`: {}", rights(user.admin, &user.roles)));
        }
        UsersCommand::List => {
            let users = connection.call(async |client| client.users().await).await?;
            let row = |user: &User| {
                let high = if user.high_priority { "yes" } else { "no" };
                cells(&[
                    &user.name,
                    &rights(user.admin, &user.roles),
                    &user.weight,
                    &high,
                    &user.account.as_deref().unwrap_or("-"),
                    &moment(user.created_at),
                ])
            };
            output::json_or_table(
                json,
                &users,
                &["NAME", "PROJECTS", "WEIGHT", "HIGH PRIORITY", "ACCOUNT", "CREATED"],
                row,
            );
        }
        UsersCommand::Delete { name } => {
            connection.call_once(async |client| client.delete_user(&name).await).await?;
            output::say(format!("deleted `{name}`, and revoked their tokens"));
        }
    }
    Ok(0)
}

pub async fn whoami(connection: &Connection, json: bool) -> Exit {
    let me = connection.call(async |client| client.me().await).await?;
    let facts = [
        ("name", me.name.clone()),
        ("server", connection.remote.clone().unwrap_or("this machine's own".into())),
        ("projects", rights(me.admin, &me.roles)),
        ("default project", me.default_project.clone()),
    ];
    output::json_or(json, &me, || output::facts(facts.map(|(key, value)| (key, Some(value)))));
    Ok(0)
}

pub async fn projects(connection: &Connection, command: ProjectsCommand, json: bool) -> Exit {
    let change = |flags: &ProjectFlags| ProjectChange {
        name: Some(flags.name.clone()),
        description: flags.description.clone(),
        budget_usd: flags.budget.and_then(|limit| Some(limit.0?.0)),
        weight: flags.weight,
        remove_budget: flags.budget.is_some_and(|limit| limit.0.is_none()),
    };
    match command {
        ProjectsCommand::Create(flags) => {
            let project = connection.call_once(async |client| client.create_project(&change(&flags)).await).await?;
            let said =
                format!("made `{0}`; let someone in with `towline users update USER --member {0}`", project.name);
            output::json_or_say(json, &project, said);
        }
        ProjectsCommand::Update(flags) => {
            let project =
                connection.call(async |client| client.change_project(&flags.name, &change(&flags)).await).await?;
            output::json_or_say(json, &project, format!("changed `{}`", project.name));
        }
        ProjectsCommand::List => {
            let projects = connection.call(async |client| client.projects().await).await?;
            let row = |project: &Project| {
                let state = match &project.budget_state {
                    BudgetState::Ok => String::new(),
                    state => format!(" ({state})"),
                };
                let budget = project.budget_usd.map_or("none".into(), |amount| format!("{}{state}", Usd(amount)));
                let description = plain(project.description.as_deref().unwrap_or_default());
                cells(&[
                    &project.name,
                    &Usd(project.spent_usd),
                    &budget,
                    &project.weight,
                    &roles(&project.members),
                    &description,
                ])
            };
            output::json_or_table(
                json,
                &projects,
                &["NAME", "THIS MONTH", "BUDGET", "WEIGHT", "MEMBERS", "DESCRIPTION"],
                row,
            );
        }
        ProjectsCommand::Delete { name } => {
            connection.call_once(async |client| client.delete_project(&name).await).await?;
            output::say(format!("deleted `{name}`"));
        }
    }
    Ok(0)
}

pub async fn webhooks(connection: &Connection, command: WebhooksCommand, global: &Global) -> Exit {
    match command {
        WebhooksCommand::Create { name, url, events, mine } => {
            let url = url.map_or_else(|| read_hidden("URL"), Ok)?;
            let events = events.iter().map(ToString::to_string).collect();
            let new = NewWebhook { name, url, events, project: global.project.clone(), mine };
            let webhook = connection.call_once(async |client| client.create_webhook(&new).await).await?;
            let said = format!("made `{0}`; try it with `towline webhooks test {0}`", webhook.name);
            output::json_or_say(global.json, &webhook, said);
        }
        WebhooksCommand::List => {
            let webhooks = connection.call(async |client| client.webhooks().await).await?;
            let row = |hook: &Webhook| {
                let project = hook.project.as_deref().unwrap_or("all");
                let trouble = plain(hook.trouble.as_deref().unwrap_or_default());
                cells(&[&hook.name, &plain(&hook.host), &hook.events.join(","), &project, &hook.pending, &trouble])
            };
            let header = ["NAME", "HOST", "EVENTS", "PROJECT", "PENDING", "TROUBLE"];
            output::json_or_table(global.json, &webhooks, &header, row);
        }
        WebhooksCommand::Test { name } => {
            let tested = connection.call_once(async |client| client.test_webhook(&name).await).await?;
            let verdict = format!("{}: {}", tested.state, plain(&tested.detail));
            output::json_or(global.json, &tested, || output::print(verdict));
            return Ok((tested.state != Validity::Valid).into());
        }
        WebhooksCommand::Delete { name } => {
            connection.call_once(async |client| client.delete_webhook(&name).await).await?;
            output::say(format!("deleted `{name}`"));
        }
    }
    Ok(0)
}

pub async fn audit(connection: &Connection, AuditArgs { user, limit }: AuditArgs, json: bool) -> Exit {
    let mut deeds: Vec<Deed> = Vec::new();
    loop {
        let left = PAGE.min(limit.saturating_sub(deeds.len() as u32));
        let query = AuditQuery {
            user: user.clone(),
            search: None,
            before: deeds.last().map(|last| last.sequence),
            limit: Some(left),
        };
        let page = connection.call(async |client| client.audit(&query).await).await?;
        if page.is_empty() {
            break;
        }
        deeds.extend(page);
    }
    deeds.reverse();
    let row = |deed: &Deed| {
        let result = match deed.status {
            ..=399 => "done",
            401 | 403 => "denied",
            _ => "failed",
        };
        let token = deed.token.as_deref().unwrap_or_default();
        let from = deed.address.as_deref().unwrap_or("the socket");
        cells(&[&moment(deed.at), &deed.user, &token, &from, &plain(&deed.action), &result, &plain(&deed.subject)])
    };
    output::json_or_table(json, &deeds, &["TIME", "USER", "TOKEN", "FROM", "ACTION", "RESULT", "SUBJECT"], row);
    Ok(0)
}
