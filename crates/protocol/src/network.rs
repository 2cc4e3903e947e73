//! Which address each node of a run gives to the others.
//!
//! Names are avoided, since they often resolve only on the node itself.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpNet,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub hostname: String,
    /// Set by its admin.
    pub address: Option<String>,
    /// The one with the default route first.
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: String,
    /// For NCCL and Gloo. Never loopback.
    pub interface: Option<String>,
}

/// One for each node: on a subnet that all share, or else each one's main address.
pub fn endpoints(nodes: &[Reach], network: Option<IpNet>) -> Vec<Endpoint> {
    let is_usable = |interface: &&Interface| {
        network.map_or(!interface.address.addr().is_loopback(), |network| network.contains(&interface.address.addr()))
    };
    let on = |subnet: IpNet| -> Option<Vec<&Interface>> {
        let found = nodes.iter().map(|node| {
            node.interfaces.iter().filter(is_usable).find(|interface| subnet.contains(&interface.address.addr()))
        });
        // The same address twice is a private bridge that each node has for itself.
        found
            .collect::<Option<Vec<_>>>()
            .filter(|found| found[1..].iter().all(|other| other.address != found[0].address))
    };
    let shared = nodes
        .first()
        .and_then(|first| first.interfaces.iter().filter(is_usable).find_map(|interface| on(interface.address)));
    let one_machine = nodes.iter().all(|node| node.hostname == nodes[0].hostname);
    let endpoint = |(rank, node): (usize, &Reach)| {
        let interface = match (&node.address, &shared) {
            (Some(address), _) => {
                node.interfaces.iter().find(|interface| interface.address.addr().to_string() == *address)
            }
            (None, Some(shared)) => Some(shared[rank]),
            (None, None) => node.interfaces.iter().find(is_usable),
        };
        let address = node.address.clone().or(interface.map(|interface| interface.address.addr().to_string()));
        Endpoint {
            address: address.unwrap_or_else(|| if one_machine { "127.0.0.1".into() } else { node.hostname.clone() }),
            interface: interface
                .filter(|interface| !interface.address.addr().is_loopback())
                .map(|interface| interface.name.clone()),
        }
    };
    match nodes {
        [_] => vec![Endpoint { address: "127.0.0.1".into(), interface: None }],
        _ => nodes.iter().enumerate().map(endpoint).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(nodes: [&str; 2], network: Option<&str>) -> Vec<String> {
        let interface = |text: &str| {
            text.split_once('=')
                .map(|(name, address)| Interface { name: name.into(), address: address.parse().unwrap() })
        };
        let node = |(text, hostname): (&str, &str)| Reach {
            hostname: hostname.into(),
            address: None,
            interfaces: text.split(' ').filter_map(interface).collect(),
        };
        let nodes: Vec<Reach> = nodes.into_iter().zip(["a", "b"]).map(node).collect();
        let shown = |endpoint: Endpoint| format!("{}={}", endpoint.interface.unwrap_or_default(), endpoint.address);
        endpoints(&nodes, network.map(|network| network.parse().unwrap())).into_iter().map(shown).collect()
    }

    #[test]
    fn a_shared_subnet_wins_and_each_node_names_its_own_interface() {
        let nodes = [
            "lo=127.0.0.1/8 wan=1.2.3.4/24 nat=172.17.0.1/16 eno1=10.0.0.1/24 ib0=10.9.0.1/16",
            "nat=172.17.0.1/16 eth0=10.0.0.2/24 ib1=10.9.0.2/16",
        ];
        assert_eq!(chosen(nodes, None), ["eno1=10.0.0.1", "eth0=10.0.0.2"]);
        assert_eq!(chosen(nodes, Some("10.9.0.0/16")), ["ib0=10.9.0.1", "ib1=10.9.0.2"]);
    }

    #[test]
    fn loopback_is_never_used_across_machines() {
        assert_eq!(
            chosen(["lo=127.0.0.1/8 a=10.1.0.1/24", "lo=127.0.0.1/8 b=10.2.0.1/24"], None),
            ["a=10.1.0.1", "b=10.2.0.1"]
        );
        assert_eq!(chosen(["lo=127.0.0.1/8", "lo=127.0.0.1/8"], None), ["=a", "=b"]);
    }
}
