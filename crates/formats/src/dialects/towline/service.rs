//! The `service` section.

use towline_core::service::{Autoscaling, Replicas, Service};

use crate::{
    reader::{Reader, Section},
    tree::{Node, Value},
};

pub static SERVICE: Section = Section {
    synonyms: &[("healthCheck", "health_check"), ("readiness_probe", "health_check"), ("ports", "port")],
    related: &[&REPLICAS],
    ..Section::plain(
        "`service`",
        &["port", "protocol", "replicas", "health_check", "auth", "check_every", "start_timeout", "drain_timeout"],
    )
};
static REPLICAS: Section = Section {
    synonyms: &[("min_replicas", "min"), ("max_replicas", "max")],
    ..Section::plain("`service.replicas`", &["min", "max", "requests_per_replica", "scale_down_after"])
};

pub fn read(node: &Node, reader: &mut Reader) -> Service {
    let mut service = Service::default();
    for (key, node) in reader.fields(node, &SERVICE, "service: {replicas: 2, health_check: /health}") {
        match key {
            "port" => service.port = reader.port(node),
            "protocol" => service.protocol = reader.parsed(node),
            "replicas" if matches!(node.value, Value::Map(_)) => {
                service.replicas = Replicas::Auto(autoscaling(node, reader))
            }
            "replicas" => service.replicas = reader.count(node).map(Replicas::Fixed).unwrap_or_default(),
            "health_check" => service.health_check = reader.text(node),
            "auth" => service.auth = reader.yes_or_no(node),
            "check_every" => service.check_every = reader.parsed(node),
            "start_timeout" => service.start_timeout = reader.parsed(node),
            _ => service.drain_timeout = reader.parsed(node),
        }
    }
    service
}

fn autoscaling(node: &Node, reader: &mut Reader) -> Autoscaling {
    let mut auto = Autoscaling::default();
    reader.require(node, &["max"], "`replicas`");
    for (key, node) in reader.fields(node, &REPLICAS, "replicas: {min: 0, max: 8}") {
        match key {
            "min" => auto.min = reader.count(node).unwrap_or_default(),
            "max" => auto.max = reader.count(node).unwrap_or_default(),
            "requests_per_replica" => auto.requests_per_replica = reader.count(node).unwrap_or_default(),
            _ => auto.scale_down_after = reader.parsed(node).unwrap_or_default(),
        }
    }
    auto
}
