//! A PTX simulator that checks values, ordering and hardware limits.
