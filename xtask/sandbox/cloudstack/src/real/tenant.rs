//! A domain of its own on a real server, with all that one cluster needs.

use anyhow::{Context, Result};
use sandbox::objects::text;
use sandbox::{RealServer, Setup, until_ok};
use serde_json::Value;

use super::zone::{NAME, Zone};
use crate::client::Client;
use crate::plain::Place;
use crate::role::FOR_KUBERNETES_SERVICE;

/// A User with an isolated network.
pub const ISOLATED: Setup = Setup { name: "isolated", omits: &["routes"] };
/// A User with a VPC, whose tier has an ACL list of its own.
pub const VPC: Setup = Setup { name: "vpc", omits: &[] };
/// A User who is a regular member of a project with an isolated network.
pub const PROJECT: Setup = Setup { name: "project", omits: &["routes"] };
/// A project's VPC, under the role that the Kubernetes service makes. That role may write no tags.
pub const KUBERNETES_SERVICE: Setup = Setup {
    name: "kubernetes-service",
    omits: &[
        "one-name",
        "named-addresses",
        "lasting-id",
        "restore-after-hand-over",
        "hand-over-to-another-name",
        "hand-over-from-a-dead-cluster",
        "two-addresses-of-one-name",
        "routes",
    ],
};
/// A User with a VPC, whose tier has internal load balancers. Their addresses take no names.
pub const INTERNAL: Setup = Setup { name: "internal", omits: KUBERNETES_SERVICE.omits };

/// The limits on VMs, addresses, volumes, processors, memory and primary storage.
const RESOURCE_TYPES: [u8; 6] = [0, 1, 2, 8, 9, 10];

pub struct Tenant {
    pub admin: Client,
    /// A user of the account that owns the network, or its project.
    pub owner: Client,
    pub place: Place,
    /// A project that the controller's account may see, and that holds nothing.
    pub empty_project: String,
    zone: Zone,
    domain: String,
    /// The name of the controller's account.
    account: &'static str,
}

impl Tenant {
    pub async fn make(server: &RealServer, setup: Setup, has_peer: bool) -> Result<Self> {
        let admin = Client::new(&server.url, (server.key.clone(), server.secret.clone()), None)?;
        let zone = Zone::find_or_make(&admin).await?;
        let domain = admin.create(&format!("createDomain&name={NAME}-{}", sandbox::uuid())).await?;
        let in_project = [PROJECT, KUBERNETES_SERVICE].contains(&setup);
        let mut tenant = Self {
            owner: admin.clone(),
            admin,
            place: Place { network: String::new(), vpc: None },
            empty_project: String::new(),
            zone,
            domain,
            account: if in_project { "member" } else { "owner" },
        };
        if let Err(error) = tenant.furnish(setup, has_peer).await {
            tenant.remove().await.ok();
            return Err(error);
        }
        Ok(tenant)
    }

    async fn furnish(&mut self, setup: Setup, has_peer: bool) -> Result<()> {
        let mut user = self.admin.require("listRoles&name=User").await?;
        if has_peer {
            // The Go controller does not start without this command, which a User lacks.
            let rules = [("listManagementServersMetrics", "allow")];
            user = self.role("go", &format!("roleid={user}"), &rules).await?;
        }
        self.owner.keys = self.add_account("owner", &user).await?;
        self.lift_limits(&format!("domainid={}", self.domain)).await?;
        self.lift_limits(&format!("domainid={}&account=owner", self.domain)).await?;
        if self.account != "owner" {
            let role = if setup == PROJECT { user } else { self.service_role().await? };
            self.add_account(self.account, &role).await?;
            let project = self.add_project("cluster").await?;
            self.lift_limits(&format!("projectid={project}")).await?;
            self.owner.project = Some(project);
        }
        self.empty_project = self.add_project("empty").await?;
        self.add_network(setup).await?;
        // The server stops the router of a network that has no VM.
        self.deploy("keeps-the-router").await.map(drop)
    }

    async fn add_account(&self, name: &str, role: &str) -> Result<(String, String)> {
        let request = format!("createAccount&{}&roleid={role}", self.new_user(name));
        self.keys_of(&self.admin.run(&request).await?["account"]["user"][0]).await
    }

    /// Adds a user to the controller's account, and gives its id and keys.
    pub async fn add_user(&self) -> Result<(String, (String, String))> {
        let made = self.admin.run(&format!("createUser&{}", self.new_user(self.account))).await?;
        Ok((text(&made["user"]["id"]).to_owned(), self.keys_of(&made["user"]).await?))
    }

    fn new_user(&self, account: &str) -> String {
        let (name, password, domain) = (sandbox::uuid(), sandbox::uuid(), &self.domain);
        format!(
            "account={account}&domainid={domain}&username={name}&password={password}\
             &firstname=ccm&lastname=live&email=ccm@example.com"
        )
    }

    async fn keys_of(&self, user: &Value) -> Result<(String, String)> {
        let keys = self.admin.run(&format!("registerUserKeys&id={}", text(&user["id"]))).await?;
        let part = |name| keys["userkeys"][name].as_str().map(str::to_owned);
        part("apikey").zip(part("secretkey")).context("registerUserKeys gave no keys")
    }

    async fn lift_limits(&self, of: &str) -> Result<()> {
        for kind in RESOURCE_TYPES {
            self.admin.run(&format!("updateResourceLimit&{of}&resourcetype={kind}&max=-1")).await?;
        }
        Ok(())
    }

    /// The Kubernetes service makes its role only together with a cluster, so this one is a copy.
    async fn service_role(&self) -> Result<String> {
        let rules = FOR_KUBERNETES_SERVICE.map(|command| (command, "allow"));
        self.role("kubernetes-service", "type=User", &[&rules[..], &[("*", "deny")]].concat()).await
    }

    /// A role belongs to no domain, so it stays for later runs.
    async fn role(&self, name: &str, basis: &str, rules: &[(&str, &str)]) -> Result<String> {
        if let Some(role) = self.admin.find(&format!("listRoles&name={NAME}-{name}")).await? {
            return Ok(role);
        }
        let role = self.admin.create(&format!("createRole&name={NAME}-{name}&{basis}")).await?;
        for (rule, permission) in rules {
            let request =
                format!("createRolePermission&roleid={role}&rule={rule}&permission={permission}");
            self.admin.run(&request).await?;
        }
        Ok(role)
    }

    async fn add_project(&self, name: &str) -> Result<String> {
        let request = format!(
            "createProject&name={name}&displaytext={name}&account=owner&domainid={}",
            self.domain
        );
        let project = self.admin.create(&request).await?;
        if self.account != "owner" {
            self.admin
                .run(&format!("addAccountToProject&projectid={project}&account={}", self.account))
                .await?;
        }
        Ok(project)
    }

    async fn add_network(&mut self, setup: Setup) -> Result<()> {
        let offering = match setup {
            ISOLATED | PROJECT => "DefaultIsolatedNetworkOfferingWithSourceNatService",
            INTERNAL => "DefaultIsolatedNetworkOfferingForVpcNetworksWithInternalLB",
            _ => "DefaultIsolatedNetworkOfferingForVpcNetworks",
        };
        let offering = self.offering("listNetworkOfferings", offering).await?;
        let named = format!("name=nodes&displaytext=nodes&zoneid={}", self.zone.id);
        let mut network = format!(
            "createNetwork&{named}&networkofferingid={offering}&gateway=10.1.0.1&netmask=255.255.252.0"
        );
        if ![ISOLATED, PROJECT].contains(&setup) {
            let offering = self.offering("listVPCOfferings", "Default VPC offering").await?;
            let vpc = format!("createVPC&{named}&vpcofferingid={offering}&cidr=10.1.0.0/16");
            let vpc = self.owner.create(&vpc).await?;
            let acl =
                self.owner.create(&format!("createNetworkACLList&name=custom&vpcid={vpc}")).await?;
            if setup == INTERNAL {
                let item = "protocol=all&action=Allow&traffictype=Ingress&cidrlist=10.1.0.0/16";
                self.owner.create(&format!("createNetworkACL&aclid={acl}&{item}")).await?;
            }
            network += &format!("&vpcid={vpc}&aclid={acl}");
            self.place.vpc = Some(vpc);
        }
        self.place.network = self.owner.create(&network).await?;
        Ok(())
    }

    /// The server matches a part of the name.
    async fn offering(&self, command: &str, name: &str) -> Result<String> {
        let found = self.admin.list(&format!("{command}&name={name}")).await?;
        let found = found.iter().find(|it| it["name"] == name);
        Ok(text(&found.with_context(|| format!("the server lacks {name}"))?["id"]).to_owned())
    }

    /// Starts a VM.
    pub async fn deploy(&self, name: &str) -> Result<Value> {
        let Zone { id, template, offering } = &self.zone;
        let request = format!(
            "deployVirtualMachine&name={name}&zoneid={id}&templateid={template}&serviceofferingid={offering}&networkids={}",
            self.place.network
        );
        Ok(self.owner.run(&request).await?["virtualmachine"].take())
    }

    /// Deletes the domain, with all that is in it.
    pub async fn remove(&self) -> Result<()> {
        let request = format!("deleteDomain&id={}&cleanup=true", self.domain);
        until_ok("the domain is deleted", || self.admin.run(&request)).await.map(drop)
    }
}
