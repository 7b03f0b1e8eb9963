//! Provider IDs: the one form that we write, and every form that a release has written.

use ccm_core::{Error, Result};

use crate::api::is_uuid;

/// A Node's provider ID cannot change, so neither can this form.
pub(super) fn format(server_id: &str) -> String {
    format!("stackit://{server_id}")
}

/// The server that a provider ID names, or `None` if it belongs to another cloud.
pub(super) fn parse<'a>(provider_id: &'a str, our_region: &str) -> Result<Option<&'a str>> {
    let (region, id) = match provider_id.split_once("://") {
        None => ("", provider_id),
        Some(("stackit", rest)) => rest.split_once('/').unwrap_or(("", rest)),
        // From the time when STACKIT ran OpenStack's controller, which always wrote the slash.
        Some(("openstack", rest)) => rest.split_once('/').unwrap_or_default(),
        Some(_) => return Ok(None),
    };
    if !is_uuid(id) {
        return Err(Error::invalid(format!("provider ID {provider_id:?} names no server"))
            .remedy("register the Node again with none, or with stackit://<server UUID>"));
    }
    if !region.is_empty() && region != our_region {
        return Err(Error::invalid(format!(
            "provider ID {provider_id:?} is in another region than global.region, {our_region}"
        )));
    }
    Ok(Some(id))
}

pub(crate) fn is_foreign(provider_id: &str) -> bool {
    matches!(parse(provider_id, ""), Ok(None))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ID: &str = "3f2b8c1e-7a4d-4e59-9b06-c5d1e8f2a734";

    #[test]
    fn reads_every_form_that_was_ever_written() {
        assert_eq!(format(ID), format!("stackit://{ID}"));
        for prefix in [
            "stackit://",
            "",
            "stackit:///",
            "stackit://eu01/",
            "openstack:///",
            "openstack://eu01/",
        ] {
            assert_eq!(parse(&format!("{prefix}{ID}"), "eu01"), Ok(Some(ID)), "{prefix}");
        }
    }

    #[test]
    fn another_region_or_a_broken_id_is_an_error_not_a_miss() {
        for prefix in ["stackit://eu02/", "openstack://eu02/", "openstack://", "stackit://eu01/../"]
        {
            assert!(parse(&format!("{prefix}{ID}"), "eu01").is_err(), "{prefix}");
        }
        assert!(parse("stackit://", "eu01").is_err());
    }

    #[test]
    fn another_scheme_is_not_ours() {
        assert_eq!(parse("metal://7", "eu01"), Ok(None));
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]
        #[test]
        fn fuzz_provider_ids_yield_nothing_but_a_uuid(text in "(stackit://|openstack://|/|eu01|ID|\\PC){0,5}") {
            let text = text.replace("ID", ID);
            if let Ok(Some(id)) = parse(&text, "eu01") {
                prop_assert_eq!(id, ID);
            }
        }
    }
}
