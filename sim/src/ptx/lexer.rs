//! Splits PTX into tokens, each with its line, and drops comments.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// An identifier, or an opcode with its modifiers.
    Word(&'a str),
    /// A word that starts with a dot, without the dot.
    Directive(&'a str),
    Number(&'a str),
    Text,
    Mark(char),
    End,
}

impl std::fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Token::Word(text) | Token::Number(text) => write!(f, "`{text}`"),
            Token::Directive(text) => write!(f, "`.{text}`"),
            Token::Text => f.write_str("a string"),
            Token::Mark(mark) => write!(f, "`{mark}`"),
            Token::End => f.write_str("the end of the file"),
        }
    }
}

/// The tokens of `source`. The last is always [`Token::End`].
pub fn tokenize(source: &str) -> Result<Vec<(u32, Token<'_>)>> {
    // Editors add a byte-order mark, and C callers a final NUL.
    let mut rest = source.trim_start_matches('\u{feff}').trim_end_matches('\0');
    let (mut tokens, mut line) = (Vec::new(), 1u32);
    while !rest.is_empty() {
        let (len, token) = next_token(rest).map_err(|message| Error::Parse { line, message })?;
        tokens.extend(token.map(|token| (line, token)));
        line = line.saturating_add(rest[..len].bytes().filter(|&byte| byte == b'\n').count() as u32);
        rest = &rest[len..];
    }
    tokens.push((tokens.last().map_or(1, |last| last.0), Token::End));
    Ok(tokens)
}

fn next_token(text: &str) -> Result<(usize, Option<Token<'_>>), String> {
    let bytes = text.as_bytes();
    let token = |len, token| Ok((len, Some(token)));
    match bytes {
        [byte, ..] if byte.is_ascii_whitespace() => Ok((1, None)),
        [b'/', b'/', ..] => Ok((text.find('\n').unwrap_or(text.len()), None)),
        [b'/', b'*', ..] => Ok((text[2..].find("*/").ok_or("this comment is never closed")? + 4, None)),
        [b'"', ..] => token(text[1..].find('"').ok_or("this string is never closed")? + 2, Token::Text),
        [b'0'..=b'9', ..] => token(number_len(bytes), Token::Number(&text[..number_len(bytes)])),
        [b'.', ..] => token(word_len(bytes, false), Token::Directive(&text[1..word_len(bytes, false)])),
        [b'a'..=b'z' | b'A'..=b'Z' | b'_' | b'$' | b'%', ..] => {
            let len = word_len(bytes, true);
            token(len, Token::Word(&text[..len]))
        }
        [mark, ..] if mark.is_ascii_punctuation() => token(1, Token::Mark(char::from(*mark))),
        _ => Err(format!("unexpected character {:?}", text.chars().next().unwrap_or_default())),
    }
}

fn word_len(bytes: &[u8], with_dots: bool) -> usize {
    let mut len = 1;
    loop {
        len += match bytes[len..] {
            [b':', b':', ..] => 2,
            [b'.', ..] if with_dots => 1,
            [byte, ..] if byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' => 1,
            _ => return len,
        };
    }
}

fn number_len(bytes: &[u8]) -> usize {
    let decimal = !matches!(bytes, [b'0', b'x' | b'X' | b'f' | b'F' | b'd' | b'D', ..]);
    let continues = |i: usize| match bytes[i] {
        b'+' | b'-' => decimal && bytes[i - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'.',
    };
    (1..bytes.len()).find(|&i| !continues(i)).unwrap_or(bytes.len())
}
