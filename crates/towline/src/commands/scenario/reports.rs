//! What a scenario leaves beside its tests' output.

use std::{
    fmt::Write,
    fs::{self, File},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use towline_formats::scenario::Scenario;

use super::{
    Launcher, Results,
    drive::{Judged, STDOUT, Status},
    nccl,
};
use crate::output::{self, plain};

pub(super) async fn write(
    launcher: &Launcher<'_>,
    name: &str,
    scenario: &Scenario,
    results: &Results,
    judged: &[Judged],
    as_json: bool,
) -> anyhow::Result<()> {
    let (is_on, passed) =
        (|report: &str| scenario.reports.get(report) != Some(&false), !judged.iter().any(Judged::is_bad));
    let folder =
        results.there.clone().filter(|_| results.temporary.is_some()).unwrap_or(results.here.display().to_string());
    let status =
        json!({"scenario": name, "target": launcher.target.name, "passed": passed, "results": folder, "tests": judged});
    let mut files = Vec::new();
    if is_on("status") {
        files.extend([
            ("status.json".to_owned(), format!("{status:#}\n")),
            (format!("{name}.html"), page(name, judged)),
        ]);
    }
    let measured = || judged.iter().filter(|one| !one.table.is_empty());
    if is_on("per_test") {
        files.extend(
            measured()
                .map(|one| (format!("{}/nccl.csv", one.folder), format!("{}\n{}", nccl::COLUMNS, lines(one, "")))),
        );
    }
    if is_on("nccl_comparison") && measured().next().is_some() {
        let all: String = measured().map(|one| lines(one, &(cell(&one.folder) + ","))).collect();
        files.push(("nccl_comparison.csv".into(), format!("test,{}\n{all}", nccl::COLUMNS)));
    }
    if is_on("dse") && judged.iter().any(|one| !one.params.is_empty()) {
        files.push(("dse.csv".into(), sweeps(judged)));
    }
    for (path, text) in files {
        fs::write(results.here.join(&path), text)?;
        results.send(launcher, &path).await;
    }
    if is_on("tarball") && judged.iter().any(|one| one.status == Status::Failed) {
        let path = format!("../{}.tgz", results.name);
        let mut archive =
            tar::Builder::new(GzEncoder::new(File::create(results.here.join(&path))?, Compression::fast()));
        archive.follow_symlinks(false);
        archive.append_dir_all(&results.name, &results.here)?;
        archive.into_inner()?.finish()?;
        results.send(launcher, &path).await;
    }
    let row = |one: &Judged| {
        vec![
            plain(&one.folder),
            output::state(one.status.word()),
            one.run.as_ref().map_or("-".into(), |run| run.id.clone()),
            plain(&remarks(one)),
        ]
    };
    output::json_or(as_json, &status, || {
        output::table(&["TEST", "STATUS", "RUN", "DETAIL"], judged.iter().map(row).collect())
    });
    if let Some(repository) = &launcher.target.data_repository {
        match towline_api::post_json(&repository.endpoint, repository.verify_certs, &status).await {
            Ok(()) => output::say(format!("sent the status to {}", plain(&repository.endpoint))),
            Err(error) => output::warn(format!(
                "the status did not reach the data repository {}: {}",
                plain(&repository.endpoint),
                plain(&error)
            )),
        }
    }
    Ok(())
}

fn params(one: &Judged) -> String {
    one.params.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

fn remarks(one: &Judged) -> String {
    let all = [Some(params(one)), one.bus_bandwidth.map(|figure| format!("{figure} GB/s")), one.detail.clone()];
    all.into_iter().flatten().filter(|remark| !remark.is_empty()).collect::<Vec<_>>().join("; ")
}

/// Quoted, and never taken for a formula.
fn cell(text: &str) -> String {
    format!("\"{}{}\"", if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" }, text.replace('"', "\"\""))
}

fn lines(one: &Judged, start: &str) -> String {
    one.table.iter().fold(String::new(), |mut text, (size, figures)| {
        let _ = writeln!(text, "{start}{size},{}", figures.map(|figure| figure.to_string()).join(","));
        text
    })
}

/// The best step of a test is the one with the highest bandwidth.
fn sweeps(judged: &[Judged]) -> String {
    let mut text = String::from("test,params,status,bus_bandwidth,best\n");
    let steps = || judged.iter().filter(|one| !one.params.is_empty());
    for one in steps() {
        let is_best = one.bus_bandwidth.is_some()
            && steps().all(|other| other.test != one.test || other.bus_bandwidth <= one.bus_bandwidth);
        let figure = one.bus_bandwidth.map(|figure| figure.to_string()).unwrap_or_default();
        let _ = writeln!(text, "{},{},{},{figure},{is_best}", cell(&one.folder), cell(&params(one)), one.status.word());
    }
    text
}

fn page(name: &str, judged: &[Judged]) -> String {
    let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;");
    let mut page = format!(
        "<!doctype html>\n<meta charset=\"utf-8\">\n<title>{0}</title>\n<style>body {{ font-family: sans-serif }} td, th {{ padding: .2em 1em; text-align: left }} \
         .passed {{ color: green }} .failed {{ color: red }}</style>\n<h1>{0}</h1>\n<table>\n<tr><th>Test<th>Status<th>Detail\n",
        escaped(name)
    );
    for one in judged {
        let (folder, status) = (escaped(&one.folder), one.status.word());
        let test = if one.run.is_some() { format!("<a href=\"./{folder}/{STDOUT}\">{folder}</a>") } else { folder };
        let _ = writeln!(page, "<tr><td>{test}<td class=\"{status}\">{status}<td>{}", escaped(&remarks(one)));
    }
    page + "</table>\n"
}
