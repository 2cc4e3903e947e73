//! A target's `cloud` section.

use towline_core::cloud::Cloud;

use crate::{
    reader::{Reader, Section},
    tree::Node,
};

pub static CLOUD: Section = Section {
    synonyms: &[
        ("ami_id", "machine_image"),
        ("subnet_id", "subnets"),
        ("subnet_ids", "subnets"),
        ("security_group_id", "security_groups"),
        ("security_group_ids", "security_groups"),
        ("idle_timeout", "keep_warm"),
        ("zone", "region"),
    ],
    ..Section::plain("`cloud`", Cloud::KEYS)
};

pub fn read(node: &Node, reader: &mut Reader) -> Cloud {
    let mut cloud = Cloud::default();
    for (key, node) in reader.fields(node, &CLOUD, "cloud: {region: us-east-1}") {
        match key {
            "credential" => cloud.credential = reader.text(node),
            "endpoint" => cloud.endpoint = reader.text(node),
            "region" => cloud.region = reader.text(node),
            "instance_type" => cloud.instance_type = reader.text(node),
            "machine_image" => cloud.machine_image = reader.text(node),
            "ssh_user" => cloud.ssh_user = reader.text(node),
            "ssh_key_name" => cloud.ssh_key_name = reader.text(node),
            "identity" => cloud.identity = reader.text(node),
            "userdata_script" => cloud.userdata_script = reader.text(node),
            "roar_ref" => cloud.roar_ref = reader.text(node),
            "price" => cloud.price = reader.parsed(node),
            "keep_warm" => cloud.keep_warm = reader.parsed(node),
            "disk" => cloud.disk = reader.parsed(node),
            "runtime" => cloud.runtime = reader.parsed(node),
            "job_idle_timeout" => cloud.job_idle_timeout = reader.parsed(node),
            "start_timeout" => cloud.start_timeout = reader.parsed(node),
            "abandon_after" => cloud.abandon_after = reader.parsed(node),
            "hold_results" => cloud.hold_results = reader.parsed(node),
            "wait_for_capacity" => cloud.wait_for_capacity = reader.parsed(node),
            "listing_lag" => cloud.listing_lag = reader.parsed(node),
            "max_instances" => cloud.max_instances = reader.count(node),
            "auto_terminate" => cloud.auto_terminate = reader.yes_or_no(node),
            "reconcile_on_start" => cloud.reconcile_on_start = reader.yes_or_no(node),
            "key_on_machine" => cloud.key_on_machine = reader.yes_or_no(node),
            "install_roar" => cloud.install_roar = reader.yes_or_no(node),
            "subnets" => cloud.subnets = reader.texts(node),
            "security_groups" => cloud.security_groups = reader.texts(node),
            _ => unreachable!("`{key}` is listed but not read"),
        }
    }
    cloud
}
