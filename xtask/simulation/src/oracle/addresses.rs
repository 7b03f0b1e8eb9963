//! Whose each address is, followed through every change of a Service.

use std::collections::{BTreeMap, BTreeSet};

use sandbox::objects::uid;
use serde_json::Value;
use tokio::time::Instant;

use super::violation::{Kind, Violation};
use super::want::{Want, is_ready, shown_address};
use crate::keys::{KUBE_VIP_ADDRESSES, annotation, key_of, namespace};
use crate::script::CLUSTERS;

/// A cluster, and `namespace/name` in it.
pub type NameKey = (usize, String);

#[derive(Default)]
pub struct Addresses {
    /// The Services by UID.
    holders: BTreeMap<String, Holder>,
    names: BTreeMap<NameKey, Name>,
    /// The UIDs of all that have ever asked for a name, which a restore of etcd does not undo.
    ever_named: BTreeSet<String>,
    /// Addresses that machines gave up. A load balancer that sat on one has to move.
    pub retired: BTreeSet<String>,
    /// Whether listings have lied since the cluster last settled, in a way that no reader can detect.
    pub is_misled: bool,
    /// Until when a read may lag for longer than the controller assumes, and show a host's old address.
    pub lags_until: Option<Instant>,
}

struct Holder {
    /// For messages.
    title: String,
    scope: (usize, String),
    name: Option<NameKey>,
    keep: Option<bool>,
    /// Whether it has ever asked for a name, and so may share an address.
    was_named: bool,
    /// Whether the controller has surely seen its name and its wish to keep. That is so if it was
    /// created with them, or if the cluster has settled since.
    is_firm: bool,
    address: Option<String>,
    /// Addresses that came with a restored status or annotation, and so prove nothing.
    restored: BTreeSet<String>,
    changed_at: Instant,
}

#[derive(Default)]
struct Name {
    /// The address, while it must outlive its Services.
    kept: Option<String>,
    /// The title of each Service that has asked to keep it, with the address that it had.
    keepers: BTreeSet<(String, String)>,
    /// Whether anyone has asked to keep it.
    may_be_kept: bool,
    /// A served Service never moves for a name. So once one has taken up or dropped this name
    /// beside others, more than one outcome is right.
    is_ambiguous: bool,
    changed_at: Option<Instant>,
}

impl Addresses {
    /// `is_restored` says that the status, if it is new, was written from a backup.
    pub fn saw(
        &mut self,
        cluster: usize,
        service: &Value,
        want: &Want,
        is_restored: bool,
    ) -> Option<Violation> {
        let name = want.address_name.as_ref();
        let name = name.map(|name| (cluster, format!("{}/{name}", namespace(service))));
        let known = self.holders.remove(uid(service));
        let is_new = known.is_none();
        let mut holder = known.unwrap_or_else(|| Holder {
            title: format!("{} {}", CLUSTERS[cluster], key_of(service)),
            scope: (cluster, namespace(service).to_owned()),
            name: name.clone(),
            keep: want.keep,
            was_named: self.ever_named.contains(uid(service)),
            is_firm: true,
            address: None,
            restored: BTreeSet::new(),
            changed_at: Instant::now(),
        });
        self.follow_wishes(&mut holder, name, want.keep, is_new);
        self.ever_named.extend(holder.was_named.then(|| uid(service).to_owned()));

        let (shown, mut violation) = (shown_address(service), None);
        if !want.is_wanted {
            holder.address = None;
        } else if is_restored && holder.address.is_none() {
            // kube-vip announces what the annotation says, whoever wrote it.
            let announced =
                annotation(service, KUBE_VIP_ADDRESSES).into_iter().flat_map(|it| it.split(','));
            holder.restored.extend(announced.chain(shown).map(str::to_owned));
        } else if let Some(shown) = shown.filter(|it| !holder.restored.contains(*it)) {
            violation = self.assign(&mut holder, shown);
        }
        if let (Some(key), Some(true), Some(address)) = (&holder.name, holder.keep, &holder.address)
        {
            let name = self.names.entry(key.clone()).or_default();
            name.keepers.insert((holder.title.clone(), address.clone()));
        }
        self.holders.insert(uid(service).to_owned(), holder);
        violation
    }

    fn follow_wishes(
        &mut self,
        holder: &mut Holder,
        name: Option<NameKey>,
        keep: Option<bool>,
        is_new: bool,
    ) {
        let (is_renamed, has_new_wish) = (holder.name != name, holder.keep != keep);
        if let Some(old) = holder.name.as_ref().filter(|_| is_renamed) {
            self.make_ambiguous(old);
        }
        if let Some(key) = &name {
            let joins_late = is_renamed && (holder.was_named || self.names.contains_key(key));
            if joins_late || (is_new && self.holders_of(key).any(|other| !other.is_firm)) {
                self.make_ambiguous(key);
            }
            let record = self.names.entry(key.clone()).or_default();
            record.may_be_kept |= keep == Some(true);
            record.changed_at = Some(Instant::now());
            record.kept.take_if(|_| has_new_wish || keep == Some(false));
        }
        holder.is_firm &= !is_renamed && !has_new_wish;
        holder.was_named |= name.is_some();
        (holder.name, holder.keep, holder.changed_at) = (name, keep, Instant::now());
    }

    /// `holder` is not among the others meanwhile.
    fn assign(&mut self, holder: &mut Holder, address: &str) -> Option<Violation> {
        let title = holder.title.clone();
        self.follow_return(holder, address);
        holder.restored.clear();
        match holder.address.replace(address.to_owned()) {
            Some(old) if old == address => return None,
            _ if self.retired.contains(address) && self.lags_until > Some(Instant::now()) => {}
            Some(old) if !self.retired.contains(&old) => {
                return Some(
                    Kind::AddressMoved.because(format!("{title} went from {old} to {address}")),
                );
            }
            _ => {}
        }
        let violation =
            self.check_owner(holder, address).or_else(|| self.check_name(holder, address));
        self.confirm_kept(holder);
        violation
    }

    /// A Service that is restored from before it asked to keep its address may return to it, since
    /// the mark records that Service. It then shares the address with whoever names it.
    fn follow_return(&mut self, holder: &mut Holder, address: &str) {
        let keeper = (holder.title.clone(), address.to_owned());
        let is_its_own = |name: &Name| name.keepers.contains(&keeper);
        let key = self.names.iter().find(|(_, name)| is_its_own(name)).map(|(key, _)| key.clone());
        if let Some(key) = key.filter(|key| holder.name.as_ref() != Some(key))
            && holder.restored.contains(address)
        {
            self.make_ambiguous(&key);
            holder.was_named = true;
        }
    }

    fn check_owner(&self, holder: &Holder, address: &str) -> Option<Violation> {
        let may_share =
            |other: &Holder| other.scope == holder.scope && other.was_named && holder.was_named;
        let mut users = self.holders.values().filter(|it| it.address.as_deref() == Some(address));
        let user = users.find(|other| !may_share(other)).map(|other| other.title.clone());
        let is_own = |key: &NameKey| holder.name.as_ref() == Some(key) || !holder.is_firm;
        let keeper = self.kept().find(|(key, kept)| *kept == address && !is_own(key));
        let owner = user.or(keeper.map(|(key, _)| format!("the name {}", title_of(key))))?;
        Some(
            Kind::AddressTaken
                .because(format!("{} got {address}, which belongs to {owner}", holder.title)),
        )
    }

    fn check_name(&mut self, holder: &Holder, address: &str) -> Option<Violation> {
        let key = holder.name.as_ref().filter(|_| holder.is_firm)?;
        // The design asks for two listings that lack the name, and here the cloud may have given them.
        // The name may then have another address, even one that no Service has shown.
        if self.is_misled {
            self.make_ambiguous(key);
        }
        let name = self.names.get(key).filter(|name| !name.is_ambiguous)?;
        let is_other = |other: &&String| *other != address;
        let sharers = Vec::from_iter(self.holders_of(key).filter(|other| other.is_firm));
        let (kind, other) = match sharers.iter().find_map(|it| it.address.as_ref().filter(is_other))
        {
            Some(other) => (Kind::NameSplit, other),
            None => (Kind::KeptLost, name.kept.as_ref().filter(is_other)?),
        };
        let what = format!("{} got {address}, but the name {} has {other}", holder.title, key.1);
        Some(kind.because(what))
    }

    fn confirm_kept(&mut self, holder: &Holder) {
        let Some(key) = &holder.name else { return };
        let is_disputed = self.holders_of(key).any(|other| other.keep == Some(false));
        let name = self.names.entry(key.clone()).or_default();
        if holder.is_firm && holder.keep == Some(true) && !is_disputed && !name.is_ambiguous {
            name.kept = holder.address.clone().or(name.kept.take());
        }
    }

    pub fn saw_gone(&mut self, uid: &str) {
        if let Some(Holder { name: Some(key), is_firm, .. }) = self.holders.remove(uid) {
            self.names.entry(key.clone()).or_default().changed_at = Some(Instant::now());
            if !is_firm {
                self.make_ambiguous(&key);
            }
        }
    }

    /// The controller has caught up with this Service, so what it shows counts from now on.
    pub fn settled(&mut self, service: &Value) -> Option<Violation> {
        let shown = shown_address(service).filter(|_| is_ready(service))?;
        let mut holder = self.holders.remove(uid(service))?;
        let violation = self.assign(&mut holder, shown);
        holder.is_firm = true;
        self.confirm_kept(&holder);
        self.holders.insert(uid(service).to_owned(), holder);
        violation
    }

    /// Forgets what a cluster did after `backup`. The cloud remembers it, so neither the Services'
    /// old addresses nor the names' old states can be counted on.
    pub fn rewind(&mut self, cluster: usize, backup: Instant) {
        self.holders.retain(|_, it| it.scope.0 != cluster || it.changed_at < backup);
        for (key, name) in &mut self.names {
            if key.0 == cluster && name.changed_at.is_some_and(|at| at >= backup) {
                (name.is_ambiguous, name.kept) = (true, None);
            }
        }
    }

    /// An operator is about to release a name or hand it over. Returns its kept address, which may
    /// now go. While a Service is served there, the command must refuse, so nothing changes.
    pub fn give_up(&mut self, key: &NameKey) -> Option<String> {
        if self.holders_of(key).any(|holder| holder.address.is_some() && holder.is_firm) {
            return None;
        }
        if self.holders_of(key).next().is_some() {
            self.make_ambiguous(key);
        }
        self.names.get_mut(key)?.kept.take()
    }

    /// A name may have been handed to `key`'s cluster. `address` is given if it surely was.
    pub fn receive(&mut self, key: &NameKey, address: Option<String>) {
        match address.filter(|_| !self.names.contains_key(key)) {
            Some(address) => self.names.entry(key.clone()).or_default().kept = Some(address),
            None => self.make_ambiguous(key),
        }
        let name = self.names.entry(key.clone()).or_default();
        (name.may_be_kept, name.changed_at) = (true, Some(Instant::now()));
    }

    pub fn make_ambiguous(&mut self, key: &NameKey) {
        let name = self.names.entry(key.clone()).or_default();
        (name.is_ambiguous, name.kept) = (true, None);
    }

    pub fn is_ambiguous(&self, key: &NameKey) -> bool {
        self.names.get(key).is_some_and(|name| name.is_ambiguous)
    }

    /// Whether anyone can have asked to keep an address of this name. An address whose name was
    /// taken is kept under another, so an ambiguous name in the cluster excuses any.
    pub fn may_be_kept(&self, key: &NameKey) -> bool {
        let mut asked = self.names.iter().filter(|(_, name)| name.may_be_kept);
        asked.any(|(other, name)| other == key || (other.0 == key.0 && name.is_ambiguous))
    }

    /// The addresses that the cloud must still hold.
    pub fn kept(&self) -> impl Iterator<Item = (&NameKey, &str)> {
        self.names.iter().filter_map(|(key, name)| Some((key, name.kept.as_deref()?)))
    }

    fn holders_of(&self, key: &NameKey) -> impl Iterator<Item = &Holder> {
        self.holders.values().filter(move |holder| holder.name.as_ref() == Some(key))
    }
}

pub fn title_of((cluster, name): &NameKey) -> String {
    format!("{} {name}", CLUSTERS[*cluster])
}
