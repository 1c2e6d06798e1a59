//! Assembles PTX, and counts the machine instructions of its main loop.

use bittile_test_ptxas::Cubin;

use crate::Result;

/// What `ptxas` made of a kernel. Counts are for one warp and one trip of the main loop.
pub struct Assembled {
    pub registers: u32,
    /// Spills, and products that `ptxas` had to serialise.
    pub faults: Vec<&'static str>,
    pub instructions: usize,
    pub global_loads: usize,
    pub products: usize,
    pub multiply_adds: u64,
}

struct Instruction<'a> {
    address: u64,
    opcode: &'a str,
    /// Where it branches to.
    target: Option<u64>,
}

impl<'a> Instruction<'a> {
    /// From a line such as `/*0a90*/ @P0 BRA 0xc60 ; /* encoding */`.
    fn parse(line: &'a str) -> Option<Self> {
        let (address, rest) = line.trim_start().strip_prefix("/*")?.split_once("*/")?;
        let mut words = rest.split_once(';')?.0.split_whitespace().skip_while(|word| word.starts_with('@'));
        let (hexadecimal, opcode) = (|digits| u64::from_str_radix(digits, 16).ok(), words.next()?);
        let target = words.last().filter(|_| opcode.starts_with("BRA"));
        let target = target.and_then(|word| hexadecimal(word.strip_prefix("0x")?));
        Some(Self { address: hexadecimal(address)?, opcode, target })
    }

    /// One warp's share, if this is a product such as `HMMA.16816.F32`, `OMMA.SF.16864.F32` or `HGMMA.64x176x16.F32`.
    fn multiply_adds(&self) -> Option<u64> {
        let mut parts = self.opcode.split('.').filter(|&part| part != "SF");
        let (name, shape) = (parts.next()?, parts.next()?);
        if name.ends_with("GMMA") {
            return Some(shape.split('x').map(|side| side.parse::<u64>().ok()).product::<Option<u64>>()? / 4);
        }
        shape.strip_prefix("168").filter(|_| name.ends_with("MMA"))?.parse().ok().map(|k: u64| 16 * 8 * k)
    }
}

pub fn assemble(ptx: &str) -> Result<Assembled> {
    let cubin = Cubin::assemble(ptx)?;
    let listing = cubin.sass()?;
    let code: Vec<Instruction> = listing.lines().filter_map(Instruction::parse).collect();

    let loops = code.iter().filter_map(|branch| Some(branch.target?..=branch.address));
    let within = |span: std::ops::RangeInclusive<u64>| code.iter().filter(move |one| span.contains(&one.address));
    let with_products = loops.filter(|span| within(span.clone()).any(|one| one.multiply_adds().is_some()));
    let main = with_products.min_by_key(|span| span.end() - span.start()).ok_or("no loop has a product")?;
    // A wait spins out of line. The branch back from it is part of a trip.
    let comes_back = |one: &&Instruction| {
        !main.contains(&one.address) && one.target.is_some_and(|to| to != *main.start() && main.contains(&to))
    };
    let products: Vec<u64> = within(main.clone()).filter_map(Instruction::multiply_adds).collect();

    Ok(Assembled {
        registers: cubin.registers().ok_or("ptxas reported no registers")?,
        faults: cubin.faults(),
        instructions: within(main.clone()).count() + code.iter().filter(comes_back).count(),
        global_loads: within(main.clone()).filter(|one| one.opcode.split('.').next() == Some("LDG")).count(),
        products: products.len(),
        multiply_adds: products.iter().sum(),
    })
}

/// The loads from global memory and the integer divisions between a kernel's last product and its last store.
pub fn waits_after_products(ptx: &str) -> Result<usize> {
    let listing = Cubin::assemble(ptx)?.sass()?;
    let code: Vec<Instruction> = listing.lines().filter_map(Instruction::parse).collect();
    let is = |one: &Instruction, names: &[&str]| one.opcode.split('.').next().is_some_and(|own| names.contains(&own));
    let is_product = |one: &Instruction| one.opcode.split('.').next().is_some_and(|name| name.ends_with("MMA"));
    let first = code.iter().rposition(is_product).ok_or("a kernel has no product")?;
    let last = code.iter().rposition(|one| is(one, &["STG", "UTMASTG"])).filter(|&last| last > first);
    // A division starts from the reciprocal of its divisor, rounded up.
    let waits = |one: &&Instruction| is(one, &["LDG", "LD"]) || is(one, &["I2F"]) && one.opcode.ends_with(".RP");
    Ok(code[first..last.ok_or("no store follows the products")?].iter().filter(waits).count())
}

/// Those of the whole kernel, without the padding at its end.
pub fn instructions(ptx: &str) -> Result<usize> {
    Ok(Cubin::assemble(ptx)?.sass()?.lines().filter_map(Instruction::parse).filter(|one| one.opcode != "NOP").count())
}
