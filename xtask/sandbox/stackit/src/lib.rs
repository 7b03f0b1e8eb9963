//! A STACKIT simulator on loopback.
