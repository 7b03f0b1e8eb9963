//! Slim views of Kubernetes objects. Fields that no controller reads, such as a Node's images and
//! every `managedFields`, are skipped while parsing and cost no memory. Never write one back whole.

mod label;
mod labels;
mod meta;
mod node;
mod selector;
mod service;

pub(crate) use label::{is_annotation_key, is_domain, is_key, is_name};
pub use label::{is_label_value, label_value};
pub use labels::Labels;
pub use meta::{Meta, Object, Resource, null_as_default};
pub use node::{AddressKind, Node, NodeAddress, NodeCondition, NodeSpec, NodeStatus, Taint};
pub use selector::Selector;
pub(crate) use service::SOURCE_RANGES;
pub use service::{
    Condition, Ingress, IngressPort, IpMode, LoadBalancerStatus, Protocol, Service, ServicePort,
    ServiceSpec, ServiceStatus, parse_source_ranges,
};
