//! Runs the opcodes of a Python pickle that make plain data. Nothing is imported or called: an opcode
//! that would is refused. The memory that the values take is counted before it is allocated.

use std::io::{self, BufRead, BufReader, Read};

use super::pickle::{Kind, Pickle, Value};
use super::source::{Bytes, Source, buffered};
use crate::allowance::Allowance;
use crate::error::quote;
use crate::limits::Limit;
use crate::{Position, ReadError, limits};

/// Python writes lists and dicts in batches of 1000, so only a huge tuple comes near this.
const STACK_VALUES: usize = 1 << 24;

/// About what the host's allocator adds to each allocation.
const ALLOCATION_OVERHEAD: usize = 24;

/// Whether a file that starts so is a pickle. Protocols 0 and 1 have no signature, but start a dict
/// or a list in one way.
pub(super) fn starts(head: &[u8]) -> bool {
    matches!(
        head,
        [0x80, 2..=5, ..] | [b'(', b'd' | b'l', b'p', b'0', b'\n', ..] | [b'}' | b']', b'q', 0, ..]
    )
}

pub(super) fn load(source: Source<'_>) -> Result<Pickle, ReadError> {
    let mut machine = Machine {
        input: buffered(source.bytes),
        pickle: Pickle { allowance: source.allowance, ..Pickle::default() },
        memory: Memory { allowance: source.allowance, bytes: 0 },
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        depths: Vec::new(),
        scratch: Vec::new(),
    };
    while machine.pickle.root.is_none() {
        let position = Position::Byte(machine.pickle.length);
        machine.step().map_err(|error| error.at(position))?;
    }
    // A gzip's checksum comes after the pickle's end.
    io::copy(&mut machine.input, &mut io::sink())?;
    Ok(machine.pickle)
}

/// The memory that the pickle's tables hold.
struct Memory {
    allowance: Allowance,
    bytes: u64,
}

impl Memory {
    /// Makes room for `more` items in a table, unless that would pass the limit.
    #[inline]
    fn reserve<T>(&mut self, table: &mut Vec<T>, more: usize) -> Result<(), ReadError> {
        let old = table.capacity();
        if table.len() + more > old {
            // A table grows by a quarter, so that little of the limit goes to unused room.
            let new = (table.len() + more).max(old + old / 4);
            let overhead = if old == 0 { ALLOCATION_OVERHEAD } else { 0 };
            self.bytes += ((new - old) * size_of::<T>() + overhead) as u64;
            self.allowance.check(Limit::SNAPSHOT_BYTES, self.bytes)?;
            table.reserve_exact(new - table.len());
        }
        Ok(())
    }

    /// Appends an item, and gives its index.
    fn push<T>(&mut self, table: &mut Vec<T>, item: T) -> Result<u64, ReadError> {
        self.reserve(table, 1)?;
        table.push(item);
        Ok(table.len() as u64 - 1)
    }
}

struct Machine<'a> {
    input: BufReader<Bytes<'a>>,
    pickle: Pickle,
    memory: Memory,
    stack: Vec<Value>,
    marks: Vec<usize>,
    /// The values that later opcodes may refer to. A key that was skipped has [`Value::OTHER`].
    memo: Vec<Value>,
    /// How deep each container is known to nest.
    depths: Vec<u8>,
    scratch: Vec<u8>,
}

fn damaged(what: &str) -> ReadError {
    ReadError::malformed(format!("the pickle is damaged: {what}"))
}

fn cut_off() -> ReadError {
    ReadError::malformed("the pickle is cut off")
}

fn too_deep() -> ReadError {
    ReadError::limit(limits::NESTING, "levels of nesting")
}

impl Machine<'_> {
    /// Runs one opcode. The names are those of Python's `pickletools`.
    fn step(&mut self) -> Result<(), ReadError> {
        let opcode = self.little_endian(1)? as u8;
        let value = match opcode {
            0x80 => return self.bytes(1).map(drop), // PROTO
            0x95 => return self.bytes(8).map(drop), // FRAME
            b'.' => return self.pop().map(|root| self.pickle.root = Some(root)), // STOP
            b'(' if self.marks.len() >= limits::NESTING => return Err(too_deep()),
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'0' => return self.pop().map(drop), // POP
            b'1' => return self.mark().map(|mark| self.stack.truncate(mark)), // POP_MARK
            b'2' => self.top()?,                 // DUP

            b'N' | 0x88 | 0x89 => Value::OTHER, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.bytes(8).map(|_| Value::OTHER)?, // BINFLOAT
            b'F' => self.line().map(|_| Value::OTHER)?, // FLOAT
            b'K' => Value::new(Kind::Small, self.little_endian(1)?)?, // BININT1
            b'M' => Value::new(Kind::Small, self.little_endian(2)?)?, // BININT2
            b'J' => self.signed(4)?,            // BININT
            0x8a => self.little_endian(1).and_then(|length| self.signed(length))?, // LONG1
            0x8b => self.little_endian(4).and_then(|length| self.signed(length))?, // LONG4
            b'I' | b'L' => self.decimal().and_then(|number| self.number(number))?, // INT, LONG

            0x8c | b'U' | b'C' => self.counted_text(1)?, // SHORT_BIN{UNICODE,STRING,BYTES}
            b'X' | b'T' | b'B' => self.counted_text(4)?, // BIN{UNICODE,STRING,BYTES}
            0x8d | 0x8e | 0x96 => self.counted_text(8)?, // BIN{UNICODE,BYTES}8, BYTEARRAY8
            b'V' => self.line().map(drop).and_then(|()| self.scratch_as_text())?, // UNICODE

            b']' | b')' | 0x8f => self.container(Kind::List, self.stack.len())?, // EMPTY_*
            b'}' => self.container(Kind::Dict, self.stack.len())?,               // EMPTY_DICT
            0x85..=0x87 => self.container(Kind::List, self.last((opcode - 0x84).into())?)?, // TUPLEn
            b'l' | b't' | 0x91 => self.mark().and_then(|mark| self.container(Kind::List, mark))?,
            b'd' => self.mark().and_then(|mark| self.container(Kind::Dict, mark))?, // DICT
            b'a' => return self.append(self.last(1)?),                              // APPEND
            b's' => return self.append(self.last(2)?),                              // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => return self.mark().and_then(|mark| self.append(mark)),

            0x94 => return self.put(self.memo.len() as u64), // MEMOIZE
            b'q' | b'r' | b'p' => return self.memo_key(opcode).and_then(|key| self.put(key)),
            b'h' | b'j' | b'g' => {
                let key = usize::try_from(self.memo_key(opcode)?).unwrap_or(usize::MAX);
                *self.memo.get(key).ok_or_else(|| damaged("an unknown reference"))?
            }

            // GLOBAL, INST, STACK_GLOBAL, REDUCE, BUILD, OBJ, NEWOBJ, EXTn, PERSID and their kin
            b'c' | b'i' | 0x93 | b'R' | b'b' | b'o' | 0x81..=0x84 | 0x92 | b'P' | b'Q' => {
                return Err(self.refuse_code(opcode));
            }
            _ => return Err(damaged(&format!("{opcode:#04x} is no opcode"))),
        };
        if self.stack.len() >= STACK_VALUES {
            return Err(ReadError::limit(STACK_VALUES, "values in a tuple"));
        }
        self.stack.push(value);
        Ok(())
    }

    fn refuse_code(&mut self, opcode: u8) -> ReadError {
        let name = match (opcode, &self.stack[..]) {
            (0x93, &[.., module, _]) => self.pickle.text(module),
            (b'c' | b'i', _) => self.line().ok(),
            _ => None,
        };
        let from = name.map(|name| format!(" from {}", quote(&String::from_utf8_lossy(name))));
        ReadError::malformed(format!(
            "the pickle asks to run Python code{}, which restow never does: a memory snapshot is plain data",
            from.unwrap_or_default()
        ))
    }

    fn bytes(&mut self, count: u64) -> Result<&[u8], ReadError> {
        if count > limits::LINE_BYTES as u64 {
            return Err(ReadError::limit(limits::LINE_BYTES, "bytes in a string"));
        }
        self.scratch.resize(count as usize, 0);
        self.input.read_exact(&mut self.scratch).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => cut_off(),
            _ => error.into(),
        })?;
        self.pickle.length += count;
        Ok(&self.scratch)
    }

    fn line(&mut self) -> Result<&[u8], ReadError> {
        self.scratch.clear();
        let mut bounded = self.input.by_ref().take(limits::LINE_BYTES as u64 + 1);
        self.pickle.length += bounded.read_until(b'\n', &mut self.scratch)? as u64;
        match self.scratch.pop() {
            Some(b'\n') => Ok(&self.scratch),
            _ if self.scratch.len() < limits::LINE_BYTES => Err(cut_off()),
            _ => Err(ReadError::limit(limits::LINE_BYTES, "bytes in a string")),
        }
    }

    /// Reads a number of one to eight bytes.
    #[inline]
    fn little_endian(&mut self, count: u64) -> Result<u64, ReadError> {
        if let Some(&word) = self.input.buffer().first_chunk() {
            self.input.consume(count as usize);
            self.pickle.length += count;
            return Ok(u64::from_le_bytes(word) & u64::MAX >> (64 - 8 * count));
        }
        Ok(self.bytes(count)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn signed(&mut self, count: u64) -> Result<Value, ReadError> {
        let bytes = self.bytes(count)?;
        let negative = bytes.last().is_some_and(|byte| byte & 0x80 != 0);
        let number = bytes
            .iter()
            .try_rfold(0u64, |number, &byte| Some(number.checked_mul(256)? | u64::from(byte)));
        self.number(number.filter(|_| !negative))
    }

    fn decimal(&mut self) -> Result<Option<u64>, ReadError> {
        let digits = str::from_utf8(self.line()?).unwrap_or_default();
        Ok(digits.trim_end_matches('L').parse().ok())
    }

    fn number(&mut self, number: Option<u64>) -> Result<Value, ReadError> {
        match number {
            None => Ok(Value::OTHER),
            Some(small @ ..Value::INDICES) => Value::new(Kind::Small, small),
            Some(large) => {
                Value::new(Kind::Large, self.memory.push(&mut self.pickle.large, large)?)
            }
        }
    }

    fn counted_text(&mut self, count_bytes: u64) -> Result<Value, ReadError> {
        let count = self.little_endian(count_bytes)?;
        self.bytes(count)?;
        self.scratch_as_text()
    }

    fn scratch_as_text(&mut self) -> Result<Value, ReadError> {
        let Pickle { text, text_ends, .. } = &mut self.pickle;
        self.memory.reserve(text, self.scratch.len())?;
        text.extend_from_slice(&self.scratch);
        Value::new(Kind::Text, self.memory.push(text_ends, text.len())?)
    }

    /// Where the last `count` values start on the stack. They may not reach under a mark.
    fn last(&self, count: usize) -> Result<usize, ReadError> {
        let start = self.stack.len().checked_sub(count);
        let floor = self.marks.last().copied().unwrap_or(0);
        start.filter(|&start| start >= floor).ok_or_else(|| damaged("a value is missing"))
    }

    fn top(&self) -> Result<Value, ReadError> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop(&mut self) -> Result<Value, ReadError> {
        let top = self.last(1)?;
        Ok(self.stack.remove(top))
    }

    fn mark(&mut self) -> Result<usize, ReadError> {
        self.marks.pop().ok_or_else(|| damaged("a mark is missing"))
    }

    /// Makes a container of the stack's values from `start` on.
    fn container(&mut self, kind: Kind, start: usize) -> Result<Value, ReadError> {
        let index = self.memory.push(&mut self.pickle.containers, Vec::new())?;
        self.memory.push(&mut self.depths, 1)?;
        self.fill(index as usize, start)?;
        Value::new(kind, index)
    }

    /// Moves the stack's values from `start` on into the container just below them.
    fn append(&mut self, start: usize) -> Result<(), ReadError> {
        let index = start.checked_sub(1).and_then(|below| self.stack[below].container());
        self.fill(
            index.ok_or_else(|| damaged("items are added to what is no list or dict"))?,
            start,
        )
    }

    fn fill(&mut self, index: usize, start: usize) -> Result<(), ReadError> {
        for value in &self.stack[start..] {
            if let Some(inner) = value.container() {
                self.depths[index] = self.depths[index].max(self.depths[inner] + 1);
                if usize::from(self.depths[index]) > limits::NESTING {
                    return Err(too_deep());
                }
            }
        }
        let container = &mut self.pickle.containers[index];
        self.memory.reserve(container, self.stack.len() - start)?;
        container.extend(self.stack.drain(start..));
        Ok(())
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u64, ReadError> {
        match opcode {
            b'q' | b'h' => self.little_endian(1), // BINPUT, BINGET
            b'r' | b'j' => self.little_endian(4), // LONG_BINPUT, LONG_BINGET
            _ => self.decimal()?.ok_or_else(|| damaged("a reference is no number")), // PUT, GET
        }
    }

    fn put(&mut self, key: u64) -> Result<(), ReadError> {
        // Python counts its keys up, so none passes the bytes read, and the memo stays linear.
        if key > self.pickle.length {
            return Err(damaged("a reference is out of range"));
        }
        let key = key as usize;
        let missing = (key + 1).saturating_sub(self.memo.len());
        self.memory.reserve(&mut self.memo, missing)?;
        self.memo.resize(self.memo.len() + missing, Value::OTHER);
        self.memo[key] = self.top()?;
        Ok(())
    }
}
