//! The behaviour of STACKIT's API that no source confirms.

/// One unconfirmed behaviour. The simulator starts with none, and so does the opposite of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quirk {
    /// An update with a stale `version` gets 400, not 409.
    StaleVersionIsBadRequest,
    /// A change of an immutable field gets 409, not 400.
    ImmutableChangeIsConflict,
    /// An update of a missing load balancer or pool gets 400, not 404.
    UpdatingMissingIsBadRequest,
    /// Deleting a missing credential gets 404, not 200.
    DeletingMissingCredentialIsNotFound,
    /// Deleting a credential in use gets 409, not 400.
    DeletingUsedCredentialIsConflict,
    /// Replacing one pool leaves `version` alone.
    PoolUpdateKeepsVersion,
    /// A change of `status` makes a new `version`.
    StatusChangeAltersVersion,
    /// An update sends the load balancer back to `STATUS_PENDING`.
    UpdateReturnsToPending,
    /// An update is refused unless the load balancer is ready.
    UpdateNeedsReady,
    /// Addresses are reported before the load balancer is ready.
    AddressesAppearAtOnce,
    /// `false`, `[]` and `{}` are left out of answers.
    OmitsEmptyValues,
    /// Lists come back in another order.
    ReordersLists,
    /// A pool without a health check gets a default one.
    FillsInHealthCheck,
    /// A pool without targets is refused.
    RefusesEmptyPools,
    /// An update without `labels` keeps the present ones.
    OmittedLabelsAreKept,
    /// An idle timeout over the documented maximum is stored.
    AcceptsLongIdleTimeouts,
    /// Reading a missing load balancer gets a 404 in plain text.
    NotFoundIsPlainText,
    /// Reading a missing load balancer gets a 404 with a gRPC code and no message.
    NotFoundHasNoMessage,
    /// The 429 for a full quota does not say that it is one.
    QuotaRefusalIsVague,
}

impl Quirk {
    /// Every quirk.
    pub const ALL: [Self; 19] = [
        Self::StaleVersionIsBadRequest,
        Self::ImmutableChangeIsConflict,
        Self::UpdatingMissingIsBadRequest,
        Self::DeletingMissingCredentialIsNotFound,
        Self::DeletingUsedCredentialIsConflict,
        Self::PoolUpdateKeepsVersion,
        Self::StatusChangeAltersVersion,
        Self::UpdateReturnsToPending,
        Self::UpdateNeedsReady,
        Self::AddressesAppearAtOnce,
        Self::OmitsEmptyValues,
        Self::ReordersLists,
        Self::FillsInHealthCheck,
        Self::RefusesEmptyPools,
        Self::OmittedLabelsAreKept,
        Self::AcceptsLongIdleTimeouts,
        Self::NotFoundIsPlainText,
        Self::NotFoundHasNoMessage,
        Self::QuotaRefusalIsVague,
    ];
}
