//! Builds the syntax tree. Debug directives are skipped. Nesting is bounded, so that no input can overflow the stack.

use super::inline::inline_calls;
use super::lexer::{Token, tokenize};
use super::*;
use crate::{Error, Result};

const MAX_DEPTH: u32 = 64;

/// Parses a whole module.
pub fn parse(text: &str) -> Result<Source<'_>> {
    let mut parser = Parser { tokens: tokenize(text)?, position: 0, depth: 0 };
    let (mut source, mut functions) = (parser.header()?, Vec::new());
    while parser.peek() != Token::End {
        parser.item(&mut source, &mut functions)?;
    }
    for kernel in &mut source.kernels {
        if kernel.body.iter().any(|(_, statement)| matches!(statement, Statement::Call(_))) {
            kernel.body = inline_calls(&kernel.body, &functions)?;
        }
    }
    Ok(source)
}

struct Parser<'a> {
    tokens: Vec<(u32, Token<'a>)>,
    position: usize,
    depth: u32,
}

fn variable_space(token: Token) -> Option<Space> {
    match token {
        Token::Directive("global") => Some(Space::Global),
        Token::Directive("const") => Some(Space::Const),
        Token::Directive("shared") => Some(Space::Shared),
        // What a thread passes to a function is its own.
        Token::Directive("local" | "param") => Some(Space::Local),
        _ => None,
    }
}

fn literal(text: &str) -> Option<Operand<'static>> {
    let integer = |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
    Some(match text.as_bytes() {
        [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 => Operand::Single(integer(&text[2..], 16)? as u32),
        [b'0', b'd' | b'D', digits @ ..] if digits.len() == 16 => {
            Operand::Double(f64::from_bits(integer(&text[2..], 16)?))
        }
        [b'0', b'x' | b'X', ..] => Operand::Integer(integer(&text[2..], 16)?),
        [b'0', b'b' | b'B', ..] => Operand::Integer(integer(&text[2..], 2)?),
        _ if text.contains(['.', 'e', 'E']) => Operand::Double(text.parse().ok()?),
        [b'0', ..] => Operand::Integer(integer(text, 8)?),
        _ => Operand::Integer(integer(text, 10)?),
    })
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Token<'a> {
        self.tokens[self.position].1
    }

    fn line(&self) -> u32 {
        self.tokens[self.position].0
    }

    fn advance(&mut self) {
        self.position = (self.position + 1).min(self.tokens.len() - 1);
    }

    fn eat(&mut self, token: Token) -> bool {
        let found = self.peek() == token;
        if found {
            self.advance();
        }
        found
    }

    fn mark(&mut self, mark: char) -> bool {
        self.eat(Token::Mark(mark))
    }

    fn error<T>(&self, message: impl Into<String>) -> Result<T> {
        Err(Error::Parse { line: self.line(), message: message.into() })
    }

    fn expected<T>(&self, what: impl std::fmt::Display) -> Result<T> {
        self.error(format!("expected {what}, found {}", self.peek()))
    }

    fn expect(&mut self, token: Token) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.expected(token) }
    }

    /// Takes the next token if `read` accepts it.
    fn take<T>(&mut self, what: &str, read: impl FnOnce(Token<'a>) -> Option<T>) -> Result<T> {
        let Some(value) = read(self.peek()) else { return self.expected(what) };
        self.advance();
        Ok(value)
    }

    fn name(&mut self) -> Result<&'a str> {
        self.take("a name", |token| if let Token::Word(name) = token { Some(name) } else { None })
    }

    fn directive(&mut self, what: &str) -> Result<&'a str> {
        self.take(what, |token| if let Token::Directive(name) = token { Some(name) } else { None })
    }

    fn count(&mut self) -> Result<u32> {
        self.take("a number below 2^32", |token| match token {
            Token::Number(text) => match literal(text)? {
                Operand::Integer(value) => value.try_into().ok(),
                _ => None,
            },
            _ => None,
        })
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.mark(',') {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// A list, possibly empty, and the mark that closes it.
    fn list_until<T>(&mut self, end: char, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let items = if self.peek() == Token::Mark(end) { Vec::new() } else { self.list(item)? };
        self.expect(Token::Mark(end))?;
        Ok(items)
    }

    /// A list in parentheses, which may be left out when it is empty.
    fn parenthesized<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.mark('(') { self.list_until(')', item) } else { Ok(Vec::new()) }
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while self.line() == line && self.peek() != Token::End {
            self.advance();
        }
    }

    /// Skips to the end of a declaration: a semicolon, or a body in braces.
    fn skip_declaration(&mut self) -> Result<()> {
        let mut depth = 0u32;
        loop {
            match self.take("the end of the declaration", |token| (token != Token::End).then_some(token))? {
                Token::Mark(';') if depth == 0 => return Ok(()),
                Token::Mark('}') if depth <= 1 => return Ok(()),
                Token::Mark('}') => depth -= 1,
                Token::Mark('{') => depth += 1,
                _ => {}
            }
        }
    }

    fn header(&mut self) -> Result<Source<'a>> {
        self.expect(Token::Directive("version"))?;
        let version = self.take("a version such as 8.0", |token| {
            let Token::Number(text) = token else { return None };
            let (major, minor) = text.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        })?;
        self.expect(Token::Directive("target"))?;
        let line = self.line();
        let target = self.take("a known target such as sm_80", |token| match token {
            Token::Word(name) => Target::parse(name),
            _ => None,
        })?;
        target.check_version(version).map_err(|message| Error::Parse { line, message })?;
        while self.mark(',') {
            self.name()?;
        }
        self.expect(Token::Directive("address_size"))?;
        self.expect(Token::Number("64"))?;
        Ok(Source { version, target, variables: Vec::new(), kernels: Vec::new() })
    }

    fn item(&mut self, source: &mut Source<'a>, functions: &mut Vec<Function<'a>>) -> Result<()> {
        match self.peek() {
            Token::Directive("visible" | "extern" | "weak" | "common") => self.advance(),
            Token::Directive("file") => self.skip_line(),
            Token::Directive("func") => functions.extend(self.function()?),
            Token::Directive("section" | "pragma" | "alias") => self.skip_declaration()?,
            Token::Directive("entry") => source.kernels.push(self.kernel(source.target)?),
            Token::Directive("global" | "const" | "shared") => source.variables.extend(self.variables()?),
            _ => return self.expected("`.entry` or a declaration"),
        }
        Ok(())
    }

    fn kernel(&mut self, target: Target) -> Result<Kernel<'a>> {
        let line = self.line();
        self.advance();
        let (name, params) = (self.name()?, self.parenthesized(Self::param)?);
        let bounds = self.bounds()?;
        let clustered =
            bounds.explicit_cluster || bounds.required_cluster.is_some() || bounds.max_cluster_blocks.is_some();
        if clustered && !target.has_clusters() {
            let message = format!("clusters need sm_90 or later, but the target is {}", target.name);
            return Err(Error::Parse { line, message });
        }
        Ok(Kernel { line, name, params, bounds, body: self.body()? })
    }

    /// `None` for a declaration with no body.
    fn function(&mut self) -> Result<Option<Function<'a>>> {
        self.advance();
        let (mut params, name) = (self.parenthesized(Self::param)?, self.name()?);
        params.extend(self.parenthesized(Self::param)?);
        self.eat(Token::Directive("noreturn"));
        if self.mark(';') { Ok(None) } else { Ok(Some(Function { name, params, body: self.body()? })) }
    }

    fn param(&mut self) -> Result<Variable<'a>> {
        self.expect(Token::Directive("param"))?;
        let attributes = self.attributes(Space::Param)?;
        self.declarator(&attributes)
    }

    fn variables(&mut self) -> Result<Vec<Variable<'a>>> {
        let space = self.take("a state space", variable_space)?;
        let attributes = self.attributes(space)?;
        self.list_until(';', |parser| parser.declarator(&attributes))
    }

    /// What stands between a variable's state space and its name.
    fn attributes(&mut self, space: Space) -> Result<Variable<'a>> {
        let (mut type_name, mut align, mut elements, mut pointer) = ("", None, Some(1), false);
        while type_name.is_empty() || matches!(self.peek(), Token::Directive(_)) {
            match self.directive("a type")? {
                "ptr" => pointer = true,
                // After `.ptr`, these describe the memory pointed at.
                "align" if pointer => drop(self.count()?),
                "global" | "shared" | "const" | "local" if pointer => {}
                "align" => align = Some(self.count()?.into()),
                "v2" => elements = Some(2),
                "v4" => elements = Some(4),
                name if type_name.is_empty() => type_name = name,
                name => return self.error(format!("unexpected `.{name}` in a declaration")),
            }
        }
        Ok(Variable { line: 0, name: "", space, type_name, align, elements, initializer: Vec::new() })
    }

    fn declarator(&mut self, attributes: &Variable<'a>) -> Result<Variable<'a>> {
        let mut variable = Variable { line: self.line(), name: self.name()?, initializer: Vec::new(), ..*attributes };
        while self.mark('[') {
            let size = if self.peek() == Token::Mark(']') { None } else { Some(self.count()?) };
            variable.elements = variable.elements.zip(size).map(|(outer, size)| outer.saturating_mul(size.into()));
            self.expect(Token::Mark(']'))?;
        }
        if self.mark('=') {
            flatten(self.operand()?, &mut variable.initializer);
        }
        Ok(variable)
    }

    fn bounds(&mut self) -> Result<Bounds> {
        let mut bounds = Bounds::default();
        loop {
            match self.peek() {
                Token::Directive("reqntid") => bounds.required_block = Some(self.shape()?),
                Token::Directive("maxntid") => {
                    bounds.max_threads = self.shape()?.into_iter().reduce(u32::saturating_mul);
                }
                Token::Directive("minnctapersm") => bounds.min_blocks_per_sm = Some(self.shape()?[0]),
                Token::Directive("maxnreg") => bounds.max_registers = Some(self.shape()?[0]),
                Token::Directive("maxclusterrank") => bounds.max_cluster_blocks = Some(self.shape()?[0]),
                Token::Directive("reqnctapercluster") => bounds.required_cluster = Some(self.shape()?),
                Token::Directive("explicitcluster") => bounds.explicit_cluster = self.eat(self.peek()),
                Token::Directive("pragma") => self.skip_declaration()?,
                _ => return Ok(bounds),
            }
        }
    }

    /// A directive and its one to three sizes.
    fn shape(&mut self) -> Result<[u32; 3]> {
        let line = self.line();
        self.advance();
        let sizes = self.list(Self::count)?;
        if sizes.len() > 3 || sizes.contains(&0) {
            return Err(Error::Parse { line, message: "expected one to three sizes above 0".into() });
        }
        Ok(std::array::from_fn(|i| sizes.get(i).copied().unwrap_or(1)))
    }

    fn body(&mut self) -> Result<Vec<(u32, Statement<'a>)>> {
        let mut body = vec![(self.line(), Statement::Open)];
        self.expect(Token::Mark('{'))?;
        let mut depth = 1;
        while depth > 0 {
            let line = self.line();
            let mut add = |statement| body.push((line, statement));
            match self.peek() {
                Token::Mark('{') if depth == MAX_DEPTH => return self.error("scopes are nested too deeply"),
                Token::Mark(mark @ ('{' | '}')) => {
                    self.advance();
                    depth = if mark == '{' { depth + 1 } else { depth - 1 };
                    add(if mark == '{' { Statement::Open } else { Statement::Close });
                }
                Token::Mark(';') => self.advance(),
                Token::Directive("loc") => self.skip_line(),
                Token::Directive("pragma") => self.skip_declaration()?,
                Token::Directive("reg") => self.registers()?.into_iter().for_each(add),
                Token::Directive("shared" | "local" | "param" | "const" | "global") => {
                    self.variables()?.into_iter().map(Statement::Variable).for_each(add);
                }
                Token::Word(_) if self.tokens[self.position + 1].1 == Token::Mark(':') => add(self.label()?),
                Token::Word(_) | Token::Mark('@') => add(self.instruction()?),
                _ => return self.expected("an instruction, a declaration or `}`"),
            }
        }
        Ok(body)
    }

    fn registers(&mut self) -> Result<Vec<Statement<'a>>> {
        self.advance();
        let type_name = self.directive("a type")?;
        self.list_until(';', |parser| {
            let (name, mut count) = (parser.name()?, None);
            if parser.mark('<') {
                count = Some(parser.count()?.into());
                parser.expect(Token::Mark('>'))?;
            }
            Ok(Statement::Registers { type_name, name, count })
        })
    }

    fn label(&mut self) -> Result<Statement<'a>> {
        let name = self.name()?;
        self.advance();
        if self.eat(Token::Directive("branchtargets")) {
            return Ok(Statement::BranchTargets(name, self.list_until(';', Self::name)?));
        } else if matches!(self.peek(), Token::Directive("callprototype" | "calltargets")) {
            self.skip_declaration()?;
        }
        Ok(Statement::Label(name))
    }

    fn instruction(&mut self) -> Result<Statement<'a>> {
        let guard = match self.mark('@') {
            true if self.mark('!') => Some(Operand::Not(self.name()?)),
            true => Some(Operand::Name(self.name()?, 0)),
            false => None,
        };
        let mut words: Vec<_> = self.name()?.split('.').collect();
        while let Token::Directive(word) = self.peek() {
            words.push(word);
            self.advance();
        }
        if matches!(words[..], ["call"] | ["call", "uni"]) {
            return self.call(guard).map(Statement::Call);
        }
        Ok(Statement::Instruction(Instruction { guard, words, operands: self.list_until(';', Self::operand)? }))
    }

    fn call(&mut self, guard: Option<Operand<'a>>) -> Result<Call<'a>> {
        let mut arguments = self.parenthesized(Self::name)?;
        self.mark(',');
        let name = self.name()?;
        self.mark(',');
        arguments.extend(self.parenthesized(Self::name)?);
        // An indirect call goes on with its prototype. It is refused only if a kernel reaches it.
        if self.mark(',') {
            self.name()?;
        }
        self.expect(Token::Mark(';')).map(|()| Call { guard, name, arguments })
    }

    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return self.error("this operand is nested too deeply");
        }
        self.depth += 1;
        let result = inner(self);
        self.depth -= 1;
        result
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.mark('{') {
            return self.nested(|parser| parser.list_until('}', Self::operand)).map(Operand::Vector);
        } else if self.mark('[') {
            let (base, mut coordinates) = (self.sum()?, Vec::new());
            if self.mark(',') {
                flatten(self.nested(Self::operand)?, &mut coordinates);
            }
            self.expect(Token::Mark(']'))?;
            return Ok(Operand::Address(Box::new(base), coordinates));
        } else if self.mark('!') {
            return self.name().map(Operand::Not);
        }
        match self.sum()? {
            Operand::Name(name, 0) if self.mark('|') => Ok(Operand::Pair(name, self.name()?)),
            operand => Ok(operand),
        }
    }

    fn sum(&mut self) -> Result<Operand<'a>> {
        let mut sum = self.product()?;
        // A minus sign is left for the next term to negate itself.
        while self.mark('+') || self.peek() == Token::Mark('-') {
            match (&mut sum, self.product()?) {
                (Operand::Name(_, value) | Operand::Integer(value), Operand::Integer(term)) => {
                    *value = value.wrapping_add(term);
                }
                _ => return self.error("only an integer can be added, and only to an integer or a name"),
            }
        }
        Ok(sum)
    }

    fn product(&mut self) -> Result<Operand<'a>> {
        let mut product = self.factor()?;
        while self.mark('*') {
            match (&mut product, self.factor()?) {
                (Operand::Integer(value), Operand::Integer(factor)) => *value = value.wrapping_mul(factor),
                _ => return self.error("only integers can be multiplied"),
            }
        }
        Ok(product)
    }

    fn factor(&mut self) -> Result<Operand<'a>> {
        if self.mark('(') {
            let inner = self.nested(Self::sum)?;
            return self.expect(Token::Mark(')')).map(|()| inner);
        } else if self.peek() == Token::Word("generic") && self.tokens[self.position + 1].1 == Token::Mark('(') {
            self.advance();
            return self.nested(Self::factor);
        } else if self.mark('-') {
            return match self.nested(Self::factor)? {
                Operand::Integer(value) => Ok(Operand::Integer(value.wrapping_neg())),
                Operand::Single(bits) => Ok(Operand::Single(bits ^ 1 << 31)),
                Operand::Double(value) => Ok(Operand::Double(-value)),
                _ => self.error("only a number can be negated"),
            };
        }
        self.take("an operand", |token| match token {
            Token::Word("WARP_SZ") => Some(Operand::Integer(32)),
            Token::Word(name) => Some(Operand::Name(name, 0)),
            Token::Number(text) => literal(text),
            _ => None,
        })
    }
}

fn flatten<'a>(operand: Operand<'a>, into: &mut Vec<Operand<'a>>) {
    match operand {
        Operand::Vector(items) => items.into_iter().for_each(|item| flatten(item, into)),
        scalar => into.push(scalar),
    }
}
