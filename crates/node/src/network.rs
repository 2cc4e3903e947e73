//! The addresses at which other nodes may reach this one.

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use towline_protocol::network::Interface;

/// Bridges of container engines and virtual machines, which look alike on every node and lead to none.
const PRIVATE: &[&str] = &["docker", "br-", "virbr", "cni", "flannel", "podman", "cali", "lxc", "lxd", "kube"];

pub fn interfaces() -> Vec<Interface> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default =
        routes.lines().filter_map(|line| line.split_once('\t')).find(|(_, rest)| rest.starts_with("00000000"));
    let describe = |found: nix::ifaddrs::InterfaceAddress| {
        let address = found.address?.as_sockaddr_in()?.ip();
        let prefix = found.netmask?.as_sockaddr_in()?.ip().to_bits().count_ones();
        let usable = found.flags.contains(InterfaceFlags::IFF_UP) && !address.is_link_local();
        let name = found.interface_name;
        let address = format!("{address}/{prefix}").parse().ok()?;
        (usable && !PRIVATE.iter().any(|private| name.starts_with(private))).then_some(Interface { name, address })
    };
    let mut interfaces: Vec<Interface> = getifaddrs().into_iter().flatten().filter_map(describe).collect();
    interfaces.sort_by_key(|interface| default.is_none_or(|(name, _)| name != interface.name));
    interfaces
}
