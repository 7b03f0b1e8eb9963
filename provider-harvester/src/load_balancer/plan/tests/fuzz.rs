//! Plans from annotations and responses that nobody checked.

use super::*;
use crate::fixtures::{any_text, mutated};

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn fuzz_any_annotations_and_load_balancer_give_an_error_or_steps_of_one_line(
        values in prop::collection::vec(prop::option::of(any_text()), annotations::ANNOTATIONS.len()),
        primarys_network in any_text(),
        response in mutated(refused("no matched IPPool").whole()),
        settled in mutated(balancer(marked(ID)).whole()),
        cluster_name in prop_oneof![Just("guest".to_owned()), any_text()],
        is_idle in any::<bool>(),
    ) {
        let keys = annotations::ANNOTATIONS.iter().map(|annotation| annotation.name());
        let service = served(annotations(Value::from_iter(keys.zip(values))));
        let balancers = [settled, response].map(serde_json::from_value::<Balancer>);
        let balancers = Vec::from_iter(balancers.into_iter().flatten().map(Arc::new));
        let planner = Setting {
            config: Config { cluster_name, ..config() },
            quiet_for: if is_idle { QUIET } else { Duration::ZERO },
            ..Setting::new()
        };
        let mut case = owning(service.clone(), owned_by(&service, balancers.clone(), &planner.config));
        let primary = Primary {
            service: served(annotations(json!({NETWORK: primarys_network}))),
            balancer: balancers.first().cloned(),
            secondaries: Vec::new(),
            sharers: Vec::new(),
        };
        (case.observed.primary, case.observed.lives_on) = (Some(primary), true);
        case.observed.predecessors = balancers.clone();

        let deletion = planner.delete(&case);
        prop_assert!(deletion.is_ok());
        for plan in [planner.serve(&case), deletion].into_iter().flatten() {
            for step in plan.steps() {
                prop_assert!(!step.description.contains(char::is_control), "{step:?}");
            }
        }
        for orphan in balancers.iter().filter_map(|it| orphan(it, false, &planner.config)) {
            prop_assert!(!orphan.resource.contains(char::is_control), "{orphan:?}");
        }
    }
}
