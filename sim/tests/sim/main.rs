//! Tests of the simulator through its public API.

mod arithmetic;
mod asynchronous;
mod availability;
mod case;
mod clusters;
mod control;
mod corpus;
mod kernel;
mod launch_control;
mod limits;
mod malformed;
mod modifiers;
mod ordering;
mod products;
mod profile;
mod tcgen05;
