//! A darvaza simulator on loopback.
