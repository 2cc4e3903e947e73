//! Text in, model out. No other crate knows that files have dialects.

mod diagnostic;
mod dialects;
pub mod env_file;
mod reader;
mod source;
mod tree;

pub use diagnostic::{Diagnostic, Invalid};
pub use dialects::{Dialect, dialect_names};
pub use source::{MAX_FILE_SIZE, Source};
use towline_core::Job;
pub use tree::{MAX_DEPTH, MAX_VALUES};

/// A job as its file has it. Flags may still change it before it is checked.
#[derive(Default)]
pub struct Draft {
    pub job: Job,
    /// None for a job made of flags alone.
    document: Option<tree::Node>,
}

/// Reads every job in the file, in the given dialect or in the one that its content shows.
pub fn read(source: &Source, dialect: Option<Dialect>) -> Result<Vec<Draft>, Invalid> {
    let documents = tree::parse(source.text()).map_err(|diagnostic| source.invalid(vec![diagnostic]))?;
    if documents.is_empty() {
        return Err(source.invalid(vec![
            Diagnostic::new("the file is empty", None)
                .help("a job needs at least a line such as `run: python train.py`"),
        ]));
    }
    let mut reader = reader::Reader::default();
    let read = |document: tree::Node| Draft {
        job: dialect.unwrap_or_else(|| Dialect::recognise(&document)).read(&document, &mut reader),
        document: Some(document),
    };
    let drafts = documents.into_iter().map(read).collect();
    if reader.diagnostics.is_empty() { Ok(drafts) } else { Err(source.invalid(reader.diagnostics)) }
}

/// Reads and checks every job in the file.
pub fn read_jobs(source: &Source, dialect: Option<Dialect>) -> Result<Vec<Job>, Invalid> {
    read(source, dialect)?.into_iter().map(|draft| draft.check(source, &[])).collect()
}

impl Draft {
    /// The job, if it meets every rule. Problems point into the file, except at the `overridden` keys,
    /// which are written as in `limits.grace`.
    pub fn check(self, source: &Source, overridden: &[String]) -> Result<Job, Invalid> {
        let locate = |problem: towline_core::check::Problem| {
            let by_flag = (1..=problem.path.len()).any(|depth| overridden.contains(&problem.path[..depth].join(".")));
            let document = self.document.as_ref().filter(|_| !by_flag);
            Diagnostic::from_sentence(&problem.message, document.map(|document| document.locate(&problem.path)))
        };
        let diagnostics: Vec<Diagnostic> = self.job.problems().into_iter().map(locate).collect();
        if diagnostics.is_empty() { Ok(self.job) } else { Err(source.invalid(diagnostics)) }
    }
}

/// The jobs as a Towline file.
pub fn to_yaml(jobs: &[Job]) -> String {
    let documents: Vec<String> =
        jobs.iter().map(|job| serde_saphyr::to_string(job).expect("a job is plain data")).collect();
    documents.join("---\n")
}

/// The JSON Schema of a Towline job file.
pub fn schema() -> serde_json::Value {
    let mut schema = schemars::schema_for!(Job);
    let either = serde_json::json!([{"required": ["run"]}, {"required": ["steps"]}]);
    schema.insert("oneOf".into(), either);
    schema.to_value()
}
