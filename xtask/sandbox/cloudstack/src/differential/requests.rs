//! The requests that a controller makes, with seeded variations, both valid and not.
//!
//! An entity is written as a symbol such as `<rule 3>`, since each server has its own id for it.

use fastrand::Rng;

/// A kind of entity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    pub name: &'static str,
    pub listing: &'static str,
    pub deletion: &'static str,
    /// All that the provider reads of it.
    pub fields: &'static [&'static str],
}

const ADDRESS: Kind = Kind {
    name: "address",
    listing: "listPublicIpAddresses",
    deletion: "disassociateIpAddress",
    fields: &["state", "issourcenat", "isstaticnat", "associatednetworkid", "vpcid", "tags"],
};
pub const RULE: Kind = Kind {
    name: "rule",
    listing: "listLoadBalancerRules",
    deletion: "deleteLoadBalancerRule",
    fields: &[
        "name",
        "description",
        "algorithm",
        "protocol",
        "publicipid",
        "networkid",
        "state",
        "publicport",
        "privateport",
        "cidrlist",
    ],
};
const OPENING: Kind = Kind {
    name: "firewall rule",
    listing: "listFirewallRules",
    deletion: "deleteFirewallRule",
    fields: &["ipaddressid", "protocol", "startport", "endport", "cidrlist", "state"],
};
const ACL_ITEM: Kind = Kind {
    name: "ACL item",
    listing: "listNetworkACLs&aclid=<acl>",
    deletion: "deleteNetworkACL",
    fields: &[
        "protocol",
        "startport",
        "endport",
        "cidrlist",
        "action",
        "traffictype",
        "reason",
        "state",
    ],
};
const INTERNAL: Kind = Kind {
    name: "internal rule",
    listing: "listLoadBalancers",
    deletion: "deleteLoadBalancer",
    fields: &[
        "name",
        "algorithm",
        "networkid",
        "sourceipaddress",
        "loadbalancerrule",
        "loadbalancerinstance",
    ],
};
const ROUTE: Kind = Kind {
    name: "route",
    listing: "listStaticRoutes&vpcid=<vpc>",
    deletion: "deleteStaticRoute",
    fields: &["cidr", "nexthop", "state", "tags"],
};

pub fn kinds(is_vpc: bool) -> &'static [Kind] {
    if is_vpc {
        &[ADDRESS, RULE, OPENING, ACL_ITEM, INTERNAL, ROUTE]
    } else {
        &[ADDRESS, RULE, OPENING]
    }
}

pub const VMS: usize = 3;

pub struct Request {
    pub text: String,
    pub creates: Option<Kind>,
}

pub struct Generator {
    pub random: Rng,
    pub is_vpc: bool,
    pub is_internal: bool,
    /// The symbols of all that was made, and whether each is still there.
    pub made: Vec<(Kind, String, bool)>,
}

impl Generator {
    pub fn next(&mut self) -> Request {
        loop {
            if let Some((text, creates)) = self.attempt() {
                return Request { text, creates };
            }
        }
    }

    /// `None` if there is nothing for the drawn request to act on.
    fn attempt(&mut self) -> Option<(String, Option<Kind>)> {
        let rules = if self.is_internal { INTERNAL } else { RULE };
        let any = *self.random.choice(kinds(self.is_vpc))?;
        Some(match self.random.u8(..20) {
            0 | 1 => {
                let place = if self.is_vpc { "vpcid=<vpc>" } else { "networkid=<network>" };
                (format!("associateIpAddress&{place}&customjobid=<job>"), Some(ADDRESS))
            }
            2..=5 if self.is_internal => (self.internal_rule(), Some(INTERNAL)),
            2..=5 => (self.rule()?, Some(RULE)),
            6 | 7 => (self.update()?, None),
            8..=10 => {
                let verb = self.one_of(&["assignTo", "assignTo", "removeFrom"]);
                let vms = self.one_of(&["<vm 0>", "<vm 1>", "<vm 2>", "<vm 0>,<vm 1>"]);
                (
                    format!(
                        "{verb}LoadBalancerRule&id={}&virtualmachineids={vms}",
                        self.entity(rules)?
                    ),
                    None,
                )
            }
            11..=13 if self.is_vpc && self.random.u8(..4) > 0 => self.in_vpc(),
            11..=13 => {
                let address = self.entity(ADDRESS)?;
                (
                    format!("createFirewallRule&ipaddressid={address}{}", self.opening()),
                    Some(OPENING),
                )
            }
            14 | 15 => (self.tags()?, None),
            16 => (self.stickiness()?, None),
            17 => (self.look_up(any)?, None),
            _ => (format!("{}&id={}", any.deletion, self.entity(any)?), None),
        })
    }

    fn rule(&mut self) -> Option<String> {
        let (address, port) = (self.entity(ADDRESS)?, self.port());
        let algorithm = self.usually("roundrobin", &["source", "leastconn", "random"]);
        let protocol = self.usually(
            "&protocol=tcp",
            &["", "&protocol=tcp-proxy", "&protocol=udp", "&protocol=ssl"],
        );
        let (cidrs, description) = (self.cidrs(), self.one_of(&["", "&description=Service a/b"]));
        Some(format!(
            "createLoadBalancerRule&name=web-{port}&publicipid={address}&networkid=<network>&algorithm={algorithm}\
             &publicport={port}&privateport=30080&openfirewall=false{protocol}{cidrs}{description}"
        ))
    }

    fn internal_rule(&mut self) -> String {
        let (port, ip) = (self.port(), self.usually("10.1.3.201", &["10.1.3.202", "10.2.0.1"]));
        format!(
            "createLoadBalancer&name=web-{port}&scheme=Internal&networkid=<network>&sourceipaddressnetworkid=<network>\
             &algorithm=roundrobin&sourceport={port}&instanceport=30080&sourceipaddress={ip}"
        )
    }

    fn update(&mut self) -> Option<String> {
        let rule = self.entity(RULE)?;
        let algorithm = self.usually("&algorithm=roundrobin", &["", "&algorithm=source"]);
        let protocol = self.one_of(&["", "&protocol=tcp", "&protocol=tcp-proxy"]);
        let (cidrs, text) =
            (self.cidrs(), self.one_of(&["", "&description=marked", "&name=renamed"]));
        Some(format!("updateLoadBalancerRule&id={rule}{algorithm}{protocol}{cidrs}{text}"))
    }

    fn opening(&mut self) -> String {
        let (start, protocol) = (self.port(), self.usually("tcp", &["udp"]));
        let end = self.usually(start, &["9000"]);
        format!("&protocol={protocol}&startport={start}&endport={end}{}", self.cidrs())
    }

    fn in_vpc(&mut self) -> (String, Option<Kind>) {
        if self.random.bool() {
            let item = "createNetworkACL&aclid=<acl>&networkid=<network>&action=Allow&traffictype=Ingress&reason=ours";
            return (format!("{item}{}", self.opening()), Some(ACL_ITEM));
        }
        let cidr = self.one_of(&[
            "10.244.1.0/24",
            "10.244.2.0/24",
            "10.244.3.0/24",
            "10.244.0.0/16",
            "10.1.8.0/24",
        ]);
        let hop = self.usually("10.1.0.77", &["10.1.0.78", "192.0.2.1"]);
        (format!("createStaticRoute&vpcid=<vpc>&cidr={cidr}&nexthop={hop}"), Some(ROUTE))
    }

    fn tags(&mut self) -> Option<String> {
        let (verb, key) =
            (self.one_of(&["create", "create", "delete"]), self.one_of(&["a", "ccm.k8s.rs/b"]));
        let is_route = self.is_vpc && verb == "create" && self.random.bool();
        let (kind, name) =
            if is_route { (ROUTE, "StaticRoute") } else { (ADDRESS, "PublicIpAddress") };
        let (entity, value) = (self.entity(kind)?, self.usually("one", &["two", "ONE"]));
        Some(format!(
            "{verb}Tags&resourcetype={name}&resourceids={entity}&tags[0].key={key}&tags[0].value={value}"
        ))
    }

    fn stickiness(&mut self) -> Option<String> {
        let policy = self.one_of(&[
            "LbCookie&param[0].name=cookie-name&param[0].value=route",
            "SourceBased",
            "SourceBased&param[0].name=tablesize&param[0].value=200k",
            "SourceBased&param[0].name=tablesize&param[0].value=5000",
            "Unknown",
        ]);
        Some(format!(
            "createLBStickinessPolicy&lbruleid={}&name=kubernetes&methodname={policy}",
            self.entity(RULE)?
        ))
    }

    fn look_up(&mut self, kind: Kind) -> Option<String> {
        Some(match self.random.u8(..4) {
            0 => format!("listFirewallRules&ipaddressid={}", self.entity(ADDRESS)?),
            1 => format!("listLoadBalancerRules&publicipid={}", self.entity(ADDRESS)?),
            2 => format!("listLoadBalancerRuleInstances&id={}", self.entity(RULE)?),
            _ => format!("{}&id={}", kind.listing, self.entity(kind)?),
        })
    }

    /// One in eight is an entity that has been deleted.
    fn entity(&mut self, kind: Kind) -> Option<String> {
        let is_present = self.random.u8(..8) > 0;
        let found = self.made.iter().filter(|it| it.0 == kind && it.2 == is_present);
        self.random.choice(Vec::from_iter(found)).map(|(_, symbol, _)| symbol.clone())
    }

    fn port(&mut self) -> &'static str {
        self.one_of(&["80", "80", "443", "443", "53", "8080", "8081"])
    }

    fn cidrs(&mut self) -> &'static str {
        let others = [
            "&cidrlist=0.0.0.0/0",
            "&cidrlist=192.0.2.0/24",
            "&cidrlist=192.0.2.0/25,192.0.2.128/25",
            "&cidrlist=198.51.100.0/24,192.0.2.0/24",
            "&cidrlist=192.0.2.0/33",
        ];
        if self.random.bool() { "" } else { self.one_of(&others) }
    }

    fn one_of(&mut self, texts: &[&'static str]) -> &'static str {
        texts[self.random.usize(..texts.len())]
    }

    fn usually(&mut self, usual: &'static str, others: &[&'static str]) -> &'static str {
        if self.random.u8(..4) > 0 { usual } else { self.one_of(others) }
    }
}
