//! Pages of runs. Each filter has an index, so a page costs the same however many runs are stored. Only a search
//! may have to read every name.

use std::fmt::Write;

use sqlx::AssertSqlSafe;
use towline_core::{Run, RunId, State};

use crate::{Result, Store};

/// In listings, sweeps are a kind apart from other trainings.
pub const SWEEP: &str = "sweep";

#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// None for all.
    pub projects: Option<Vec<String>>,
    /// The members of this sweep. Otherwise runs and sweeps, without members.
    pub parent: Option<RunId>,
    /// Without a `parent`, members are listed among the others. Of the filters, only `search` then has an index.
    pub members_too: bool,
    pub finished_too: bool,
    pub state: Option<State>,
    /// A job's kind, or [`SWEEP`].
    pub kind: Option<String>,
    pub user: Option<String>,
    pub target: Option<String>,
    /// A part of the name, or the start of the id.
    pub search: Option<String>,
    /// Only runs whose sequence numbers lie between these.
    pub after: u64,
    pub before: Option<u64>,
    pub newest_first: bool,
    pub limit: u32,
}

/// Conditions, and the values of their parameters.
#[derive(Default)]
struct Conditions(String, Vec<String>);

impl Conditions {
    fn parameter(&mut self, value: &str) -> String {
        self.1.push(value.into());
        format!("${}", self.1.len() + 3)
    }

    fn add(&mut self, condition: &str) {
        let _ = write!(self.0, " AND {condition}");
    }

    fn equal(&mut self, column: &str, value: &str) {
        let parameter = self.parameter(value);
        self.add(&format!("{column} = {parameter}"));
    }
}

impl Store {
    pub async fn list(&self, filter: &Filter) -> Result<Vec<Run>> {
        let search = filter.search.as_deref().map(|text| text.trim().to_ascii_lowercase());
        let is_name = |text: &String| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let mut texts = filter.projects.iter().flatten().chain(&filter.user).chain(&filter.target).chain(&search);
        if filter.projects.as_ref().is_some_and(Vec::is_empty)
            || !search.iter().all(is_name)
            || texts.any(|text| text.contains('\0'))
        {
            return Ok(Vec::new());
        }
        let mut wanted = Conditions::default();
        match &filter.parent {
            Some(parent) => wanted.equal("parent", parent.as_str()),
            None if filter.members_too => {}
            // Written out, or the partial indexes would not be used.
            None => wanted.add("parent = ''"),
        }
        let is_live = filter.state.map_or(!filter.finished_too, |state| !state.is_final());
        if is_live {
            wanted.add("finished = 0");
        }
        // Few runs are unfinished, so their index is best. A planner without statistics would take the other.
        let column = |name: &str| if is_live { format!("{name} || ''") } else { name.into() };
        if let Some(projects) = &filter.projects {
            let each: Vec<String> = projects.iter().map(|project| wanted.parameter(project)).collect();
            // Several would be sorted, which costs more than passing over the others.
            let column = if each.len() > 1 { "project || ''".into() } else { column("project") };
            wanted.add(&format!("{column} IN ({})", each.join(",")));
        }
        let (state, kind) = (filter.state.map(State::as_str), filter.kind.as_deref());
        for (name, value) in
            [("state", state), ("kind", kind), ("owner", filter.user.as_deref()), ("target", filter.target.as_deref())]
        {
            if let Some(value) = value {
                wanted.equal(&column(name), value);
            }
        }
        if let Some(text) = search {
            let (part, start) = (wanted.parameter(&format!("%{text}%")), wanted.parameter(&format!("{text}%")));
            let matches = if filter.members_too && filter.parent.is_none() && !is_live {
                // The index for searches leaves members out. Those of names and of ids spare it reading every record.
                format!(
                    "sequence IN (SELECT sequence FROM runs WHERE name LIKE {part} UNION ALL \
                     SELECT sequence FROM runs WHERE id IN (SELECT id FROM runs WHERE id LIKE {start}))"
                )
            } else {
                format!("(name LIKE {part} OR id LIKE {start})")
            };
            wanted.add(&format!("name <> '' AND {matches}"));
        }
        let order = if filter.newest_first { "sequence DESC" } else { "sequence" };
        // The inner query reads only an index.
        let sql = format!(
            "SELECT record FROM runs WHERE sequence IN \
             (SELECT sequence FROM runs WHERE sequence > $1 AND sequence < $2{} ORDER BY {order} LIMIT $3) ORDER BY {order}",
            wanted.0
        );
        let bound = |sequence: u64| i64::try_from(sequence).unwrap_or(i64::MAX);
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(bound(filter.after));
        let query = query.bind(filter.before.map_or(i64::MAX, bound)).bind(i64::from(filter.limit));
        self.records(wanted.1.into_iter().fold(query, sqlx::query::QueryScalar::bind)).await
    }

    /// Those of the newest runs of that name.
    pub async fn projects_with(&self, name: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT project FROM runs WHERE name = $1 ORDER BY sequence DESC LIMIT 100");
        Ok(query.bind(name.replace('\0', "")).fetch_all(&self.database.readers).await?)
    }

    /// Those that have a run. It leaps through the index from each to the next.
    pub async fn projects(&self) -> Result<Vec<String>> {
        let leaps = "WITH RECURSIVE found (project) AS (SELECT MIN(project) FROM runs WHERE parent = '' UNION ALL \
             SELECT (SELECT MIN(runs.project) FROM runs WHERE parent = '' AND runs.project > found.project) \
             FROM found WHERE found.project IS NOT NULL) SELECT project FROM found WHERE project IS NOT NULL";
        Ok(sqlx::query_scalar(leaps).fetch_all(&self.database.readers).await?)
    }
}
