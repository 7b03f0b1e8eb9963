//! The ways in which a run can fail.

use std::fmt;

use clap::ValueEnum;

/// Each has a short name, by which a run reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// The Node of a machine that exists was deleted.
    NodeDeleted,
    /// A Node lost its taint before it had a provider ID and an address.
    NodeBare,
    /// A Node does not follow its machine.
    WrongNode,
    /// A served Service got another address.
    AddressMoved,
    /// A Service got an address that is another's.
    AddressTaken,
    /// One name has two addresses.
    NameSplit,
    /// A kept address was released, or did not come back.
    KeptLost,
    /// The cloud holds something for nobody.
    Leaked,
    /// Someone else's Node or cloud resource was changed.
    ForeignTouched,
    /// A port admitted more than its Service's old and new ranges.
    TooOpen,
    /// A paused Service's load balancer was changed.
    PauseIgnored,
    /// Ready was published for inputs that had long been replaced.
    ReadyEarly,
    /// A pod was let become Ready before its Node was a member.
    GateEarly,
    /// A pod's readiness gate never opened.
    GateStuck,
    /// A Service is Ready, though no request can reach a Node that may serve it.
    ReadyInVain,
    /// A replica wrote while another held the Lease.
    Unfenced,
    /// A secret is in a log, an Event or a status.
    SecretShown,
    /// A valid Service never became Ready.
    NeverReady,
    /// So did one whose name is shared with a Service that is refused or paused.
    HeldUp,
    /// A Service never lost its finalizer.
    NeverDeleted,
    /// A Service is Ready at an address that is not its load balancer's.
    WrongAddress,
    /// A Ready Service has other ports or source ranges than it asks for.
    WrongPorts,
    /// A Ready Service has other members than it should.
    WrongMembers,
    /// No member can serve, though an eligible Node can.
    NoLiveMember,
    /// A refused Service's members do not follow the Nodes.
    RefusedMembers,
    /// A port that was removed or narrowed stays open, as something else is refused.
    LeftOpen,
    /// The routes are not those of the Nodes.
    WrongRoutes,
    /// The controller never stops writing.
    WriteLoop,
    /// `plan` or `cleanup` fails, or finds work, where all is well.
    WrongCommand,
    /// The controller panicked.
    Panic,
    /// The simulation itself could not go on.
    BrokenRun,
}

impl Kind {
    pub fn because(self, what: impl Into<String>) -> Violation {
        Violation { kind: self, what: what.into() }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub kind: Kind,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.what)
    }
}
