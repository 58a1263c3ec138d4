//! Reads a Python pickle as plain data. Nothing is imported or called: an opcode that would is
//! refused.
//!
//! Values live in flat tables and refer to each other by index. So what a pickle shares is stored
//! once, a cycle is harmless, and nothing recurses. The crates for this format copy a shared value
//! for each use, and PyTorch shares every frame of every stack.

use std::io::{self, BufRead, Read};

use super::source::Source;
use crate::error::quote;
use crate::{Position, ReadError, limits};

/// Python writes lists and dicts in batches of 1000, so only a huge tuple comes near this.
const STACK_VALUES: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// `None`, a float, or a number that is negative or over 64 bits: no snapshot needs its value.
    Other,
    Small(u32),
    Large(u32),
    Text(u32),
    /// A list, a tuple or a set.
    List(u32),
    /// Its keys and values in turn.
    Dict(u32),
}

#[derive(Default)]
pub(super) struct Pickle {
    pub(super) root: Option<Value>,
    /// How many bytes it was read from.
    pub(super) length: u64,
    large: Vec<u64>,
    text: Vec<u8>,
    text_ends: Vec<usize>,
    containers: Vec<Vec<Value>>,
}

impl Pickle {
    pub(super) fn number(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(number) => Some(number.into()),
            Value::Large(index) => Some(self.large[index as usize]),
            _ => None,
        }
    }

    pub(super) fn text(&self, value: Value) -> Option<&[u8]> {
        let Value::Text(index) = value else { return None };
        let start = index.checked_sub(1).map_or(0, |before| self.text_ends[before as usize]);
        Some(&self.text[start..self.text_ends[index as usize]])
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        let Value::List(index) = value else { return None };
        Some(&self.containers[index as usize])
    }

    /// Looks only at a dict's first keys, or many uses of one huge dict would take quadratic time.
    pub(super) fn get(&self, dict: Value, key: &str) -> Option<Value> {
        const KEYS: usize = 64;
        let Value::Dict(index) = dict else { return None };
        let mut pairs = self.containers[index as usize].chunks_exact(2).take(KEYS);
        pairs.find(|pair| self.text(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }

    /// The whole number that a dict must have under `key`.
    pub(super) fn field(&self, dict: Value, key: &str) -> Result<u64, ReadError> {
        let value = self.get(dict, key);
        value.and_then(|value| self.number(value)).ok_or_else(|| {
            let fault =
                if value.is_some() { "is negative, or no whole number" } else { "is missing" };
            ReadError::malformed(format!("`{key}` {fault}"))
        })
    }
}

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
        input: source.into_reader(),
        pickle: Pickle::default(),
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

struct Machine<R> {
    input: R,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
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

impl<R: BufRead> Machine<R> {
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

            b'N' | 0x88 | 0x89 => Value::Other, // NONE, NEWTRUE, NEWFALSE
            b'G' => self.bytes(8).map(|_| Value::Other)?, // BINFLOAT
            b'F' => self.line().map(|_| Value::Other)?, // FLOAT
            b'K' => Value::Small(self.little_endian(1)? as u32), // BININT1
            b'M' => Value::Small(self.little_endian(2)? as u32), // BININT2
            b'J' => self.signed(4)?,            // BININT
            0x8a => self.little_endian(1).and_then(|length| self.signed(length))?, // LONG1
            0x8b => self.little_endian(4).and_then(|length| self.signed(length))?, // LONG4
            b'I' | b'L' => self.decimal().map(|number| self.number(number))?, // INT, LONG

            0x8c | b'U' | b'C' => self.counted_text(1)?, // SHORT_BIN{UNICODE,STRING,BYTES}
            b'X' | b'T' | b'B' => self.counted_text(4)?, // BIN{UNICODE,STRING,BYTES}
            0x8d | 0x8e | 0x96 => self.counted_text(8)?, // BIN{UNICODE,BYTES}8, BYTEARRAY8
            b'V' => self.line().map(drop).map(|()| self.scratch_as_text())?, // UNICODE

            b']' | b')' | 0x8f => self.container(Value::List, self.stack.len())?, // EMPTY_*
            b'}' => self.container(Value::Dict, self.stack.len())?,               // EMPTY_DICT
            0x85..=0x87 => self.container(Value::List, self.last((opcode - 0x84).into())?)?, // TUPLEn
            b'l' | b't' | 0x91 => self.mark().and_then(|mark| self.container(Value::List, mark))?,
            b'd' => self.mark().and_then(|mark| self.container(Value::Dict, mark))?, // DICT
            b'a' => return self.append(self.last(1)?),                               // APPEND
            b's' => return self.append(self.last(2)?),                               // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => return self.mark().and_then(|mark| self.append(mark)),

            0x94 => return self.put(self.memo.len() as u64), // MEMOIZE
            b'q' | b'r' | b'p' => return self.memo_key(opcode).and_then(|key| self.put(key)),
            b'h' | b'j' | b'g' => {
                let key = usize::try_from(self.memo_key(opcode)?).unwrap_or(usize::MAX);
                self.memo
                    .get(key)
                    .copied()
                    .flatten()
                    .ok_or_else(|| damaged("an unknown reference"))?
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

    fn little_endian(&mut self, count: u64) -> Result<u64, ReadError> {
        Ok(self.bytes(count)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn signed(&mut self, count: u64) -> Result<Value, ReadError> {
        let bytes = self.bytes(count)?;
        let negative = bytes.last().is_some_and(|byte| byte & 0x80 != 0);
        let number = bytes
            .iter()
            .try_rfold(0u64, |number, &byte| Some(number.checked_mul(256)? | u64::from(byte)));
        Ok(self.number(number.filter(|_| !negative)))
    }

    fn decimal(&mut self) -> Result<Option<u64>, ReadError> {
        let digits = str::from_utf8(self.line()?).unwrap_or_default();
        Ok(digits.trim_end_matches('L').parse().ok())
    }

    /// A large number, like a text, takes two bytes or more, so its index fits a `u32`.
    fn number(&mut self, number: Option<u64>) -> Value {
        let Some(number) = number else { return Value::Other };
        u32::try_from(number).map(Value::Small).unwrap_or_else(|_| {
            self.pickle.large.push(number);
            Value::Large(self.pickle.large.len() as u32 - 1)
        })
    }

    fn counted_text(&mut self, count_bytes: u64) -> Result<Value, ReadError> {
        let count = self.little_endian(count_bytes)?;
        self.bytes(count)?;
        Ok(self.scratch_as_text())
    }

    fn scratch_as_text(&mut self) -> Value {
        self.pickle.text.extend_from_slice(&self.scratch);
        self.pickle.text_ends.push(self.pickle.text.len());
        Value::Text(self.pickle.text_ends.len() as u32 - 1)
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
    fn container(&mut self, kind: fn(u32) -> Value, start: usize) -> Result<Value, ReadError> {
        let index = self.pickle.containers.len();
        if index >= limits::EVENTS {
            return Err(ReadError::limit(limits::EVENTS, "lists and dicts"));
        }
        self.pickle.containers.push(Vec::new());
        self.depths.push(1);
        self.fill(index, start)?;
        Ok(kind(index as u32))
    }

    /// Moves the stack's values from `start` on into the container just below them.
    fn append(&mut self, start: usize) -> Result<(), ReadError> {
        match start.checked_sub(1).map(|below| self.stack[below]) {
            Some(Value::List(index) | Value::Dict(index)) => self.fill(index as usize, start),
            _ => Err(damaged("items are added to what is no list or dict")),
        }
    }

    fn fill(&mut self, index: usize, start: usize) -> Result<(), ReadError> {
        for value in &self.stack[start..] {
            if let Value::List(inner) | Value::Dict(inner) = *value {
                self.depths[index] = self.depths[index].max(self.depths[inner as usize] + 1);
                if usize::from(self.depths[index]) > limits::NESTING {
                    return Err(too_deep());
                }
            }
        }
        self.pickle.containers[index].extend(self.stack.drain(start..));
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
        self.memo.resize(self.memo.len().max(key + 1), None);
        self.memo[key] = Some(self.top()?);
        Ok(())
    }
}
