//! The driver's `vprintf` and `__assertfail`.

use super::Step;
use super::cluster::Cluster;
use super::staging::Staging;
use crate::FaultKind;
use crate::check::Access;
use crate::lanes::{At, each, first};
use crate::order::Agent;
use crate::ptx::Space;

impl Cluster<'_> {
    pub fn print(&mut self, at: At, format: u64, values: u64) -> Step {
        for at in each(at.lanes).map(|lane| at.lane(lane)) {
            let (format, mut next) = (self.text_argument(at, format)?, self.read_number(at, Space::Local, values, 8)?);
            let mut rest = format.as_str();
            while let Some((before, after)) = rest.split_once('%') {
                self.printed += before;
                let Some((conversion, after)) = Conversion::parse(after) else {
                    return self.illegal(at, format!("a conversion in the format {format:?} is not simulated"));
                };
                rest = after;
                if conversion.kind == '%' {
                    self.printed.push('%');
                    continue;
                }
                let address = next.next_multiple_of(conversion.bytes as u64);
                let bits = self.read_number(at, Space::Generic, address, conversion.bytes)?;
                next = address + conversion.bytes as u64;
                let text = if conversion.kind == 's' { self.read_text(at, bits)? } else { conversion.number(bits) };
                self.printed += &conversion.padded(text);
            }
            self.printed += rest;
        }
        Ok(())
    }

    pub fn fail(&mut self, at: At, message: u64, file: u64, line: u64) -> Step {
        let at = at.lane(first(at.lanes));
        let (message, file) = (self.text_argument(at, message)?, self.text_argument(at, file)?);
        let line = self.read_number(at, Space::Local, line, 4)?;
        Err(self.fault(at, FaultKind::Trap, format!("the assertion `{message}` at {file}:{line} failed")))
    }

    /// For the one lane of `at`.
    fn read_number(&mut self, at: At, space: Space, address: u64, bytes: usize) -> Step<u64> {
        let mut staging = Staging::<256>::new();
        self.access_lanes(&Access::read(at, Agent::Thread), space, &[address; 32], bytes, &mut staging)?;
        Ok(staging.data[first(at.lanes) * bytes..][..bytes].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)))
    }

    fn read_text(&mut self, at: At, start: u64) -> Step<String> {
        let mut bytes = Vec::new();
        while let byte @ 1.. = self.read_number(at, Space::Generic, start + bytes.len() as u64, 1)? {
            bytes.push(byte as u8);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn text_argument(&mut self, at: At, place: u64) -> Step<String> {
        let start = self.read_number(at, Space::Local, place, 8)?;
        self.read_text(at, start)
    }
}

/// What follows a `%`.
struct Conversion<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
    /// Of its argument.
    bytes: usize,
    kind: char,
}

impl<'a> Conversion<'a> {
    /// With the text after it.
    fn parse(text: &'a str) -> Option<(Self, &'a str)> {
        let span = |text: &'a str, of: &str| text.split_at(text.find(|c| !of.contains(c)).unwrap_or(text.len()));
        let count = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse::<u8>().ok().map(usize::from) };
        let (flags, text) = span(text, "-0");
        let (sizes, text) = span(text, "0123456789.");
        let (length, text) = span(text, "lz");
        let kind = text.chars().next().filter(|&kind| "%cdiuxXpsfeg".contains(kind))?;
        let (width, precision) = match sizes.split_once('.') {
            Some((width, precision)) => (count(width)?, Some(count(precision)?)),
            None => (count(sizes)?, None),
        };
        let bytes = if length.is_empty() && "cdiuxX".contains(kind) { 4 } else { 8 };
        (precision.is_none() || "feg".contains(kind))
            .then(|| (Self { flags, width, precision, bytes, kind }, &text[1..]))
    }

    fn number(&self, bits: u64) -> String {
        let (value, precision) = (f64::from_bits(bits), self.precision.unwrap_or(6));
        match self.kind {
            'c' => char::from(bits as u8).into(),
            'd' | 'i' if self.bytes == 4 => (bits as i32).to_string(),
            'd' | 'i' => (bits as i64).to_string(),
            'u' => bits.to_string(),
            'x' => format!("{bits:x}"),
            'X' => format!("{bits:X}"),
            'p' => format!("{bits:#x}"),
            _ if !value.is_finite() => value.to_string().to_lowercase(),
            'f' => format!("{value:.precision$}"),
            kind => {
                let decimals = if kind == 'g' { precision.max(1) - 1 } else { precision };
                let scientific = format!("{value:.decimals$e}");
                let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
                let exponent: i32 = exponent.parse().unwrap_or_default();
                let short = |digits: &str| match kind == 'g' && digits.contains('.') {
                    true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
                    false => digits.to_owned(),
                };
                if kind == 'g' && (-4..=decimals as i32).contains(&exponent) {
                    return short(&format!("{value:.*}", (decimals as i32 - exponent) as usize));
                }
                format!("{}e{exponent:+03}", short(digits))
            }
        }
    }

    fn padded(&self, text: String) -> String {
        let width = self.width;
        match (self.flags.contains('-'), self.flags.contains('0'), text.strip_prefix('-')) {
            (true, ..) => format!("{text:<width$}"),
            (_, true, Some(digits)) => format!("-{digits:0>0$}", width.saturating_sub(1)),
            (_, true, None) => format!("{text:0>width$}"),
            _ => format!("{text:>width$}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_as_c_writes_them() {
        let floats = [
            ("g", 0.0, "0"),
            ("g", 100.0, "100"),
            ("g", -0.000_123_456_78, "-0.000123457"),
            ("g", 0.000_012_5, "1.25e-05"),
            ("g", 999_999.5, "1e+06"),
            (".9g", 16_777_216.0, "16777216"),
            ("g", f64::NEG_INFINITY, "-inf"),
            ("e", 1.5, "1.500000e+00"),
            ("08.2f", -2.5, "-0002.50"),
        ];
        let integers =
            [("d", 0xffff_fffe, "-2"), ("lld", 0xffff_fffe, "4294967294"), ("-4x", 255, "ff  "), ("3u", 7, "  7")];
        for (text, bits, expected) in floats.map(|(text, x, c)| (text, f64::to_bits(x), c)).into_iter().chain(integers)
        {
            let (conversion, rest) = Conversion::parse(text).unwrap();
            assert_eq!((conversion.padded(conversion.number(bits)).as_str(), rest), (expected, ""));
        }
        assert!(["n", "*d", "", "1.2.3f", "999d"].into_iter().all(|text| Conversion::parse(text).is_none()));
    }
}
