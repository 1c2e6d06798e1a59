//! Tests of the simulator through its public API.

mod case;
mod corpus;
