//! Compiles CUDA source to PTX with NVRTC, which needs no GPU and no host compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::{fs, ptr};

use anyhow::{Result, bail, ensure};
use libloading::Library;

use crate::install;
use crate::shell::{Run, command, on_path};

/// The compiler of the committed files. A driver takes PTX only from a compiler no newer than itself.
const VERSION: &str = "12.0.76";
/// The oldest devices that it compiles for without a warning.
const OPTIONS: [&CStr; 1] = [c"--gpu-architecture=compute_52"];

type Program = *mut c_void;
type Text = *const c_char;

pub(crate) struct Nvrtc {
    library: Library,
    /// NVRTC opens this by its bare name, which finds it only if it is loaded already.
    _builtins: Library,
}

impl Nvrtc {
    /// Finds it in the user's cache folder, or installs conda-forge's build there.
    pub(crate) fn get() -> Result<Self> {
        let prefix = install::cache()?.join(format!("nvrtc-{VERSION}"));
        let [library, builtins] =
            ["lib/libnvrtc.so.12", "lib/libnvrtc-builtins.so.12.0"].map(|file| prefix.join(file));
        if !library.exists() || !builtins.exists() {
            let program = ["micromamba", "mamba", "conda"].into_iter().find(|name| on_path(name));
            let mut create = command(program.unwrap_or("micromamba"));
            create
                .args("create --yes --quiet --override-channels --channel conda-forge".split(' '));
            create.arg("--prefix").arg(&prefix).arg(format!("cuda-nvrtc={VERSION}"));
            if program.is_none() {
                bail!("install micromamba, then run:\n  {}", create.line());
            }
            create.run()?;
        }
        // SAFETY: both libraries may be loaded at any time.
        Ok(unsafe { Self { _builtins: Library::new(builtins)?, library: Library::new(library)? } })
    }

    pub(crate) fn compile(&self, source: &Path) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            Text,
            Text,
            c_int,
            *const Text,
            *const Text,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let text = CString::new(fs::read(source)?)?;
        let name = CString::new(source.file_name().unwrap_or_default().as_encoded_bytes())?;
        let (options, mut program) = (OPTIONS.map(CStr::as_ptr), ptr::null_mut());
        // SAFETY: the types are those of nvrtc.h, and the strings outlive the program.
        unsafe {
            let create = self.library.get::<Create>(b"nvrtcCreateProgram")?;
            let status =
                create(&mut program, text.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null());
            ensure!(status == 0, "NVRTC refused {} with error {status}", source.display());
            let compile = self.library.get::<Compile>(b"nvrtcCompileProgram")?;
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let (log, ptx) = (self.output(program, "ProgramLog"), self.output(program, "PTX"));
            self.library.get::<Destroy>(b"nvrtcDestroyProgram")?(&mut program);
            // A warning is an error too.
            let log = String::from_utf8_lossy(&log?).into_owned();
            ensure!(status == 0 && log.is_empty(), "{} does not compile:\n{log}", source.display());
            ptx
        }
    }

    /// # Safety
    /// The program is alive, and NVRTC has a pair of functions that get `what`.
    unsafe fn output(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        let mut size = 0;
        // SAFETY: the types are those of nvrtc.h, and the buffer has the size that it asks for.
        unsafe {
            self.library.get::<Size>(format!("nvrtcGet{what}Size").as_bytes())?(program, &mut size);
            let mut bytes = vec![0; size + 1];
            self.library.get::<Get>(format!("nvrtcGet{what}").as_bytes())?(
                program,
                bytes.as_mut_ptr(),
            );
            Ok(CStr::from_bytes_until_nul(&bytes)?.to_bytes().to_vec())
        }
    }
}
