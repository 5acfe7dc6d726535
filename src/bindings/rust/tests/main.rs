//! The tests of the crate, as one program.
mod api;
mod attention;
mod layout;
mod operators;
