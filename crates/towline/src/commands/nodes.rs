//! `nodes`: the machines, and what is free on each.

use towline_api::Node;
use towline_core::Bytes;

use super::Exit;
use crate::{
    connection::Connection,
    output::{self, plain},
};

pub async fn nodes(connection: &Connection, json: bool) -> Exit {
    let nodes = connection.call(async |client| client.nodes().await).await?;
    if json {
        output::json(&nodes);
        return Ok(0);
    }
    output::table(
        &["NODE", "TARGET", "STATE", "GPUS FREE", "CPUS FREE", "MEMORY FREE", "RUNS"],
        nodes.iter().map(row).collect(),
    );
    for node in &nodes {
        node.notices.iter().for_each(|notice| output::warn(format!("{}: {}", node.name, plain(notice))));
    }
    Ok(0)
}

fn row(node: &Node) -> Vec<String> {
    let gpus = if node.gpus.is_empty() {
        "-".into()
    } else {
        format!("{}/{} {}", node.free_gpus, node.gpus.len(), models(node))
    };
    vec![
        node.name.clone(),
        node.target.clone(),
        output::state(&node.state),
        gpus,
        format!("{}/{}", node.free_cpus, node.cpus),
        format!("{}/{}", Bytes(node.free_memory_bytes).rounded(), Bytes(node.memory_bytes).rounded()),
        node.runs.len().to_string(),
    ]
}

pub fn models(node: &Node) -> String {
    let mut models: Vec<&str> = node.gpus.iter().map(|gpu| gpu.model.as_str()).collect();
    models.sort_unstable();
    models.dedup();
    plain(&models.join(", "))
}
