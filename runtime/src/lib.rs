//! Devices, launches, caching and tuning for bittile.
