//! A Harvester simulator on loopback.
