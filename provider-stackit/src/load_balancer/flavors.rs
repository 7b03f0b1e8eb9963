//! The plan that replaces each of yawol's flavors.

/// The plans that can be asked for, smallest first.
pub(super) const PLANS: [&str; 4] = ["p10", "p50", "p250", "p750"];

/// The plan for a yawol flavor ID. Services in live clusters rely on each entry.
pub(super) fn plan_for_flavor(flavor: &str) -> Option<&'static str> {
    let has_flavor = |flavors: &&str| flavors.split_whitespace().any(|known| known == flavor);
    FLAVORS.iter().position(has_flavor).map(|index| PLANS[index])
}

/// The flavors of each of [`PLANS`].
const FLAVORS: [&str; 4] = [
    "22b37153-8817-4c85-9805-92426b2f903c 25129382-dbe8-43eb-b71b-72253dd69452
     85f57dd5-712b-489d-a0e3-4898c3962930 osAyv1W3z2TU5D6h",
    "04b9be2d-afee-4f32-874b-8356b96ebb0b 0c69d386-ca5e-4720-8812-225bbf4d4879
     17837ed5-515a-457f-b36b-531fdb861b8a 2faeefeb-efe7-4f8b-9e52-3246a5d709f0
     410cc4c1-0684-47fa-9e72-866f1044a330 474e2367-9c96-4fc0-ac41-eac7f59a1c7b
     5fe737c2-18d8-43c6-bb11-dc9c97ff9515 64d695be-04b8-4f14-b020-712ef0e30a6b
     6f65263f-0902-47ca-8761-6e449648c8f0 7d1572e1-11c9-4872-8ce8-4b953cdf6fb3
     8b2c5d9f-e7da-4cd2-a359-e652817845fe 8d811c25-a261-4cbe-aadf-6c2d9667c842
     a24a1a07-4c66-4030-bbfd-68368e4bb8be a9704593-dc26-45b7-8b1c-a37bf42d253e
     aa603f7b-4214-486c-81ce-369535cef8ed cd49f4fd-1e48-497f-91ad-79894c8b95e4
     d651f154-7fc9-4bf6-a34a-a32e3dd57c5d ef66543f-3225-48b0-ab42-4cfda07668b8",
    "028a4cf9-d9de-4706-a6d2-3ec9a456a736 39d1344f-91dc-412a-a3b4-72e61b6c6eaa
     3b11b27e-6c73-470d-b595-1d85b95a8cdf 49902b99-b428-4e6a-ad34-d8b9e719390f
     709d7f73-41f0-4295-94d5-0f0cf351c93b 72f11e14-2825-471d-a237-b1afa775fdad
     75e8134a-e1de-4052-b3be-75c5157c47c6 79021845-f6de-46f0-be07-17835930d030
     8512c5f9-4426-47f1-a9dc-5c5a5a798b54 882a98ba-d47f-4a52-bd85-ccbc2b08f8f8
     88883131-9afa-43ad-bc4e-77b79494e89f 8a7bd5b4-7ac6-414b-ac62-a6c43229038a
     8d705710-c7a8-4e64-aa96-87add166f42d a03cf8cd-f5e4-4897-b639-41b4a1a46dc6
     b4be83e0-475c-4255-a5ef-e6876c413a09 b7aa1635-3726-4924-9d73-18b9683fb67a
     c6b4adc7-d101-48d4-a2ea-d77cbaa63768 c995089f-8d81-4085-be7b-dc2f7ad3f05f
     d04236f9-4740-4058-9695-0a80a9b3a9b0 d61f0a42-a3e0-4723-b78a-d51d3d719ade
     e3abfbba-b9fe-4973-ac92-2856f489d09a",
    "013451f5-4c26-4464-84e6-cc5f1c8b0f8a 0c85bbb2-5c85-465c-abf9-71261b8fbcd4
     1493fabc-3e5c-4992-82fc-d43e2c33902a 178cf1ad-abcb-46c2-a045-73bc935f100e
     21ff0965-d385-4e90-9ae4-e1ac8ca8f569 2787f539-a8b9-40d3-873d-6db51a2edb41
     27b97158-43d6-44a1-8cf2-d95989f2cc07 2e364c23-ee61-451c-841c-8fa25573ae9d
     309471e2-21e8-4384-8ad9-484bf56372b3 381b5633-b064-41aa-af78-cd1bd318a0e1
     396671f4-6f19-4531-98d0-127272916cee 396a0814-b339-4e9f-8d2f-ccef53937541
     442e31fa-654a-4f76-b7c2-4802592f9cc7 482434d3-3604-4f72-98d8-2af2c654d4e9
     4b4891d6-860b-4c70-b48e-d261e9751b56 53408825-7086-48c2-9126-cafdeb2d35d6
     562af0ba-2540-4b49-943e-0beb6c9afa04 5fa8e67c-4259-4353-8e29-dece88c3a394
     696d8b7a-6aaa-456c-853b-11a7ba490b66 6c1b79d7-b344-407e-808d-476187c7dcd6
     6f04a265-3a9f-4b99-bb66-944ac848af22 6fedeb8b-0536-4fbb-80b3-3791d00346b2
     704c07a3-1308-4cdd-b8f3-0892589cb99c 79b7b9a7-a062-4aab-9861-ba93c1935a68
     7bd9d46f-7c3b-4089-88e5-fca17581295e 816c3d62-3526-47c6-90b4-7c47318f7526
     84a73cca-db0b-4d56-837f-5e5422520d51 8936d6a5-30bb-4012-834c-29c599800e53
     8b46ca04-e7ec-4f01-a2ed-67e75e3fe04f 901a56b3-4c98-4725-986a-2aa081b9c955
     9b6bfa7b-bb80-4da8-aa10-ddd4cfaaa1a1 9c0a9d2d-79e9-4b99-a72f-e15c0d987e7d
     9d76cf5e-1354-446f-8ca1-0d704bee89ca a09e6576-4f74-4a4d-963a-05ec49e27f18
     a7c5c538-aef1-4f40-8c8d-1366c5b80271 a98b686a-4207-4bc2-902a-6f303da7b043
     acd9945a-f94a-4e64-a4a3-81f587b596cf ae6ea4bb-f26c-41c1-a974-ff422601c0b6
     b1ca70ea-4da7-441d-8aef-8337c5f81fb2 b9f4c5f0-49d7-48a1-ab41-34000f00664b
     baa5374c-cb97-47b9-be8c-e79103b3d097 c1e2def6-e182-4bf6-a0f9-9b5b453eb55a
     c4d49baf-fcfa-4ec1-8160-9ec7e57123fc cac16b39-a179-43c5-b5e5-ad22eca1c87c
     ccd8f298-d885-4c8b-bf40-414ee8f39967 ce99338f-afc2-4966-89e2-34e494d89e4b
     cee66b47-8465-469d-bb61-7a23073c3488 cfd6f5f6-b2da-49db-9f1c-4f2ef4c8e831
     d1f51f86-3fa3-46a1-9e9f-b8b1308f039e e6897bc6-6a21-451c-b6cb-d80725781446
     e772e068-6400-4664-8813-811e835b169e ecb39de6-8b6c-431e-8455-9d857639be92
     f5bfad0d-22d2-4e47-a807-8413e6d0818f f6303887-f07c-4976-9198-0eb0dd964b18
     f77046c4-6c41-452c-9983-7264151252fa f778f21f-b0a7-4ae0-88e9-917f01d6fb52
     fda4f402-6d43-4db5-bcf1-384596f237bb",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_the_hundred_flavors_has_one_plan() {
        assert_eq!(FLAVORS.map(|flavors| flavors.split_whitespace().count()), [4, 18, 21, 57]);
        for (plan, flavors) in PLANS.into_iter().zip(FLAVORS) {
            assert!(flavors.split_whitespace().all(|it| plan_for_flavor(it) == Some(plan)));
        }
        assert_eq!(plan_for_flavor("osAyv1W3z2TU5D6h"), Some("p10"));
        assert_eq!([plan_for_flavor(""), plan_for_flavor("72f11e14")], [None, None]);
    }
}
