//! The writes that change an address's tags. A tag cannot be edited, only deleted and created.

use ccm_core::{AddressMark, Effect, Step};

use super::operation::{Command, Operation, Sequence, Write};
use crate::api::{Address, Tag};
use crate::load_balancer::marks::{Owner, address_name, owner};

/// Makes the address's tags name `owner`. A wrong one goes first, since a key can have one value.
pub fn set_owner(address: &Address, owner: Owner<'_>) -> Sequence {
    let (present, wanted) = (owner::tags_on(address), owner.tags(address));
    let (wrong, missing) = (only_in(&present, &wanted), only_in(&wanted, &present));
    remove(address, &wrong).into_iter().chain(add(address, &missing, "its owner")).collect()
}

/// Makes `mark` the address's only name. The new tag comes before the old one goes.
pub fn set_name(address: &Address, mark: &AddressMark) -> Sequence {
    let Some(allocation) = address.allocation() else { return Vec::new() };
    let (present, wanted) =
        (address_name::tags_on(address), address_name::tags(mark, allocation.time.clone()));
    let is_in_the_way = |tag: &Tag| wanted.iter().any(|it| it.key == tag.key);
    let (in_the_way, old): (Vec<_>, Vec<_>) =
        only_in(&present, &wanted).into_iter().partition(is_in_the_way);
    let new = add(address, &only_in(&wanted, &present), &format!("the name {}", mark.describe()));
    let [first, mut last] = [in_the_way, old].map(|tags| delete(address, &tags, "its old name"));
    // The change that left both names was cut off, and its queued job may yet delete the wanted one.
    let has_two_names = address_name::marks_on(address).nth(1).is_some();
    if let Some(last) = last.as_mut().filter(|_| new.is_none() && has_two_names) {
        let delete = command("deleteTags", address, &only_in(&present, &wanted));
        let restore = command("createTags", address, wanted.get(..1).unwrap_or_default());
        last.operation = Operation::DropName { allocation, delete, restore };
    }
    [first, new, last].into_iter().flatten().collect()
}

/// Removes tags that name an owner.
pub fn remove(address: &Address, tags: &[Tag]) -> Option<Write> {
    delete(address, tags, "the owner's tags")
}

fn only_in(these: &[Tag], those: &[Tag]) -> Vec<Tag> {
    these.iter().filter(|tag| !those.contains(tag)).cloned().collect()
}

/// With their values, `deleteTags` spares tags that someone has replaced meanwhile.
fn delete(address: &Address, tags: &[Tag], what: &str) -> Option<Write> {
    write("deleteTags", address, tags, format!("take {what} off address {}", address.ip))
}

fn add(address: &Address, tags: &[Tag], what: &str) -> Option<Write> {
    write("createTags", address, tags, format!("tag address {} with {what}", address.ip))
}

fn write(
    name: &'static str,
    address: &Address,
    tags: &[Tag],
    description: String,
) -> Option<Write> {
    let step = Step::update(format!("public address {}", address.ip), description);
    (!tags.is_empty() && address.allocated.is_some())
        .then(|| command(name, address, tags).shown_as(Effect::Other, step))
}

fn command(name: &'static str, address: &Address, tags: &[Tag]) -> Command {
    Command::new(name, &[("resourcetype", "PublicIpAddress"), ("resourceids", &address.id)])
        .with_pairs("tags", "key", tags.iter().map(|tag| (&tag.key, &tag.value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mark_is_written_before_the_old_one_goes_and_the_longest_fits_a_key() {
        let (id, name) = ("c".repeat(36), "n".repeat(63));
        let mark =
            |keep| AddressMark::from_values([&*id, &name, &name, &name, keep].map(Some)).unwrap();
        let mut address =
            Address { allocated: Some("2030-01-01T12:00:00+0000".into()), ..Address::default() };
        for wanted in [mark("asked"), mark("always")] {
            for write in set_name(&address, &wanted) {
                let Operation::Send(command) = write.operation else { panic!("{write:?}") };
                let [key, value] =
                    ["tags[0].key", "tags[0].value"].map(|it| command.text(it).into());
                let tag = Tag { key, value };
                match command.name {
                    "createTags" => address.tags.push(tag),
                    _ => address.tags.retain(|it| *it != tag),
                }
                assert!(address_name::marks_on(&address).any(|it| it == wanted));
            }
            assert_eq!(Vec::from_iter(address_name::marks_on(&address)), [wanted]);
            assert!(address.tags[0].key.len() <= 255);
        }
        address.allocated = Some("2030-01-01T12:00:01+0000".into());
        assert_eq!(address_name::marks_on(&address).count(), 0);
    }
}
