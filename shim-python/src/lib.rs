//! The Rust core of the Python package: the connection to the sidecar, the mappings, and the copy.
//!
//! `python` turns Python's objects into addresses and releases the GIL; nothing else knows of Python.

mod attachment;
mod copy;
mod error;
mod fork;
mod holds;
mod keeper;
mod link;
mod mapping;
mod python;
mod session;
mod spin;
mod transfer;
