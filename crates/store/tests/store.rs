//! One suite for both databases. The PostgreSQL half needs `TESTBED_POSTGRES_URL` (see `testbed/postgres.sh`).
#![allow(clippy::print_stderr)]

use std::sync::Arc;

use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use towline_core::{
    Job, Run, RunId, State, Submission, Time,
    attempt::outcome::Outcome,
    job::{
        command::Command,
        submission::{Code, Environment},
        sweep::{Axis, Sweep},
    },
};
use towline_store::{Filter, Lookup, Store};

struct Place {
    home: tempfile::TempDir,
    url: Option<String>,
}

impl Place {
    fn sqlite() -> Self {
        Self { home: tempfile::Builder::new().prefix("a home 100%?#").tempdir().unwrap(), url: None }
    }

    async fn postgres() -> Self {
        let server = std::env::var("TESTBED_POSTGRES_URL").expect("testbed/postgres.sh sets it");
        let name = format!("store_{}", fastrand::u64(..));
        execute(&server, &format!("CREATE DATABASE {name}")).await;
        Self { url: Some(format!("{}/{name}", server.rsplit_once('/').unwrap().0)), ..Self::sqlite() }
    }

    async fn open(&self) -> towline_store::Result<Store> {
        Store::open(self.home.path(), self.url.as_deref()).await
    }

    async fn execute(&self, sql: &str) {
        let path = self
            .home
            .path()
            .to_str()
            .unwrap()
            .replace('%', "%25")
            .replace('?', "%3F")
            .replace('#', "%23")
            .replace(' ', "%20");
        execute(&self.url.clone().unwrap_or(format!("sqlite://{path}/towline.db")), sql).await;
    }

    async fn refusal(&self) -> String {
        self.open().await.err().expect("the store is refused").to_string()
    }
}

async fn execute(url: &str, sql: &str) {
    sqlx::any::install_default_drivers();
    let mut connection = AnyConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap();
    connection.close().await.unwrap();
}

fn submission(id: &str, name: &str, sequence: u64, members: u32) -> (Arc<Submission>, Vec<Run>) {
    let axis = (members > 0).then(|| ("N".into(), Axis::from_scalar(&format!("1..{members}")).unwrap()));
    let run = Some(Command::Script("echo '$1' é".into()));
    let job = Job { name: Some(name.into()), run, sweep: Sweep(axis.into_iter().collect()), ..Job::default() };
    let environment = Environment([("KEY".into(), "hunter2-hunter2".into())].into());
    let submission = Submission { id: id.parse().unwrap(), job, environment, rental: None, code: Code::default() };
    let runs = submission.runs(sequence, None, Time(5), || RunId::from_random(fastrand::u64(..)));
    (Arc::new(submission), runs)
}

async fn add(store: &Store, id: &str, name: &str, sequence: u64, members: u32) -> Vec<Run> {
    let (submission, runs) = submission(id, name, sequence, members);
    store
        .commit(&towline_core::cluster_state::Changes { submissions: vec![submission], ..changed(&runs) })
        .await
        .unwrap();
    runs
}

async fn what_is_committed_is_there_after_reopening(place: Place) {
    let store = place.open().await.unwrap();
    let (sweep, mut runs) = submission("aaaaaaaaaa", "sweep", 1, 70);
    store
        .commit(&towline_core::cluster_state::Changes { submissions: vec![sweep.clone()], ..changed(&runs) })
        .await
        .unwrap();
    runs[1].outcome = Some(Outcome::cancelled(Time(9), "on request"));
    store.commit(&changed(&runs[1..2])).await.unwrap();
    store.close().await;

    let store = place.open().await.unwrap();
    assert_eq!(store.last_sequence().await.unwrap(), 71);
    assert_eq!(store.run(runs[1].id).await.unwrap(), Some(runs.remove(1)));
    assert_eq!(store.next_member_to_read(sweep.id, 0).await.unwrap().as_ref(), runs.get(1));
    assert_eq!(store.unfinished().await.unwrap(), [((*sweep).clone(), runs)]);
    store.close().await;
    for file in std::fs::read_dir(place.home.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap_or_default();
        assert!(!bytes.windows(7).any(|window| window == b"hunter2"));
    }
}

async fn a_failed_commit_leaves_nothing(place: Place) {
    let store = place.open().await.unwrap();
    let old = add(&store, "aaaaaaaaaa", "old", 1, 0).await;
    let (sweep, mut runs) = submission("bbbbbbbbbb", "new", 2, 40);
    runs[40].id = old[0].id;
    assert!(
        store
            .commit(&towline_core::cluster_state::Changes { submissions: vec![sweep.clone()], ..changed(&runs) })
            .await
            .is_err()
    );
    assert_eq!(store.submission(sweep.id).await.unwrap(), None);
    assert_eq!(store.run(old[0].id).await.unwrap().as_ref(), old.first());
    add(&store, "cccccccccc", "next", 2, 0).await;
}

async fn runs_are_found_by_id_name_and_prefix(place: Place) {
    let store = place.open().await.unwrap();
    let old = add(&store, "abcdefghjk", "train", 1, 0).await.remove(0);
    let new = add(&store, "abxxxxxxxx", "train", 2, 0).await.remove(0);
    for (reference, run) in [("abcdefghjk", &old), ("abcd", &old), ("train", &new), ("TRAIN", &new)] {
        assert_eq!(
            store.find(reference, "default", "", |_| true).await.unwrap(),
            Lookup::Found(Box::new(run.clone())),
            "{reference}"
        );
    }
    assert_eq!(store.find("ab", "default", "", |_| true).await.unwrap(), Lookup::Ambiguous(vec![old, new]));
    for (reference, project) in
        [("train", "other"), ("a%", "default"), ("", "default"), ("a\0", "default"), ("train", "a\0")]
    {
        assert_eq!(store.find(reference, project, "", |_| true).await.unwrap(), Lookup::Missing);
    }
}

async fn listings_page_and_removal_takes_the_members(place: Place) {
    let store = place.open().await.unwrap();
    let sweep = add(&store, "aaaaaaaaaa", "sweep", 1, 5).await;
    let mut done = add(&store, "bbbbbbbbbb", "done", 7, 0).await;
    done[0].outcome = Some(Outcome::cancelled(Time(9), "on request"));
    store.commit(&changed(&done)).await.unwrap();
    let live = Filter { limit: 2, ..Filter::default() };
    assert_eq!(store.list(&live).await.unwrap(), sweep[..1]);
    assert_eq!(store.list(&Filter { projects: Some(vec!["other".into()]), ..live.clone() }).await.unwrap(), []);
    assert_eq!(store.list(&Filter { parent: Some(sweep[0].id), after: 3, ..live.clone() }).await.unwrap(), sweep[3..5]);
    store.remove(sweep[0].id).await.unwrap();
    assert_eq!(store.list(&Filter { finished_too: true, ..live }).await.unwrap(), done);
    let by_columns =
        Filter { state: Some(done[0].state()), target: Some("local".into()), limit: 1, ..Filter::default() };
    assert_eq!(store.list(&by_columns).await.unwrap(), done[..1]);
    assert_eq!(store.projects().await.unwrap(), ["default"]);
    assert_eq!(store.run(sweep[1].id).await.unwrap(), None);
}

async fn a_search_takes_in_members_when_asked(place: Place) {
    let store = place.open().await.unwrap();
    let (sweep, other) = (add(&store, "aaaaaaaaaa", "grid", 1, 3).await, add(&store, "bbbbbbbbbb", "grip", 5, 0).await);
    for finished_too in [false, true] {
        let found = async |text: &str, members_too| {
            let search = Some(text.into());
            store.list(&Filter { search, members_too, finished_too, limit: 4, ..Filter::default() }).await.unwrap()
        };
        assert_eq!(found("RI", false).await, [sweep[0].clone(), other[0].clone()]);
        assert_eq!(found("RI", true).await, sweep);
        assert_eq!(found("rid-2", false).await, []);
        assert_eq!(
            found("rid-2", true).await,
            [sweep.iter().find(|run| run.name.as_str() == "grid-2").unwrap().clone()]
        );
        assert_eq!(found(sweep[3].id.as_str(), true).await, sweep[3..]);
        assert_eq!(found("bbb", true).await, other);
    }
}

async fn the_wrong_key_and_a_newer_format_are_refused(place: Place) {
    place.open().await.unwrap().close().await;
    let key = place.home.path().join("key");
    std::fs::write(&key, [7; 32]).unwrap();
    assert!(place.refusal().await.contains("is not the key"));
    std::fs::remove_file(&key).unwrap();
    assert!(place.refusal().await.contains("is not the key"));
    assert!(!key.exists());
    place.execute("UPDATE _sqlx_migrations SET version = 999 WHERE version = 1").await;
    assert!(place.refusal().await.contains("upgrade Towline"));
}

async fn a_record_of_format_1_opens_whole(place: Place) {
    let store = place.open().await.unwrap();
    let record = include_str!("format-1-run.json");
    place
        .execute(&format!("INSERT INTO runs (sequence, id, name, project, parent, finished, has_output, record) VALUES (1, 'k7m2x9q4ab', 'train', 'default', '', 1, 1, '{record}')"))
        .await;
    let run = store.run("k7m2x9q4ab".parse().unwrap()).await.unwrap().unwrap();
    assert_eq!(run.state(), State::Failed);
    assert_eq!(serde_json::to_value(run).unwrap(), serde_json::from_str::<serde_json::Value>(record).unwrap());
}

macro_rules! on_both {
    ($($case:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test] async fn $case() { super::$case(super::Place::sqlite()).await })+
        }
        mod postgres {
            $(#[tokio::test] #[ignore = "needs a testbed"] async fn $case() {
                super::$case(super::Place::postgres().await).await
            })+
        }
    };
}

on_both!(
    what_is_committed_is_there_after_reopening,
    a_failed_commit_leaves_nothing,
    runs_are_found_by_id_name_and_prefix,
    a_search_takes_in_members_when_asked,
    listings_page_and_removal_takes_the_members,
    the_wrong_key_and_a_newer_format_are_refused,
    a_record_of_format_1_opens_whole,
);

#[tokio::test]
#[ignore = "needs a testbed"]
async fn postgres_takes_one_server_and_survives_dropped_connections() {
    let place = Place::postgres().await;
    let store = place.open().await.unwrap();
    assert!(place.refusal().await.contains("another Towline server"));
    add(&store, "aaaaaaaaaa", "before", 1, 0).await;
    place.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()").await;
    add(&store, "bbbbbbbbbb", "after", 2, 0).await;
    assert_eq!(store.last_sequence().await.unwrap(), 2);
}

fn changed(runs: &[towline_core::Run]) -> towline_core::cluster_state::Changes {
    towline_core::cluster_state::Changes { runs: runs.to_vec(), ..Default::default() }
}
