//! A Rancher simulator on loopback.
