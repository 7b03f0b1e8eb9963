//! A CloudStack simulator on loopback.
