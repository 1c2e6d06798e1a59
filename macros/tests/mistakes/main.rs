//! Mistakes that the attributes or rustc catch, and the lines that they point at.
//!
//! `TRYBUILD=overwrite cargo test -p bittile-macros` rewrites the expected messages.

#[test]
fn mistakes_point_at_the_users_line() {
    trybuild::TestCases::new().compile_fail("tests/mistakes/cases/*.rs");
}
