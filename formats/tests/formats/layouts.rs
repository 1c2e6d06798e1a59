//! Host layouts: activation scales, FRACTAL_NZ and safetensors files.

use bittile_formats::*;

use crate::support::{assert_refused, random};

#[test]
fn activation_scales_convert_between_all_layouts() {
    let values: Vec<f32> = (0..2 * 5 * 6).map(|at| 2f32.powi(at - 30)).collect();
    let scales = HostTensor::from_f32(DType::F32, &[2, 5, 6], &values).unwrap();
    for layout in ScaleLayout::ALL {
        let stored = layout.store(&scales).unwrap();
        assert_eq!(layout.load(&stored, 5, 6).unwrap(), scales);
        for other in ScaleLayout::ALL.into_iter().filter(|&other| other != layout) {
            assert_refused(other.load(&stored, 5, 6), &[&other.to_string()]);
        }
    }
    assert_eq!(ScaleLayout::ColumnMajor.store(&scales).unwrap().to_f32()[6 * 8 + 3 * 8 + 2], values[30 + 2 * 6 + 3]);
    assert_eq!(ScaleLayout::PackedUe8m0.store(&scales).unwrap().bytes()[4 * (8 + 2)..][..4], [113, 114, 127, 127]);
    assert_refused(
        ScaleLayout::PackedUe8m0.store(&HostTensor::from_f32(DType::F32, &[1, 1], &[3.0]).unwrap()),
        &["powers of two"],
    );
}

#[test]
fn fractal_nz_follows_its_formula_for_every_width() {
    let (experts, rows, cols) = (2, 19, 71);
    for (dtype, width) in [(DType::Bf16, 16), (DType::I8, 32), (DType::I4, 64)] {
        let mut rng = fastrand::Rng::with_seed(4);
        let values: Vec<f32> = (0..experts * rows * cols).map(|_| rng.i8(-8..8).into()).collect();
        let plain = HostTensor::from_f32(dtype, &[experts, rows, cols], &values).unwrap();
        let stored = plain.to_fractal_nz().unwrap();
        assert_eq!(stored.shape(), [experts, cols.div_ceil(width), 2, 16, width]);
        let mut wanted = vec![0.0; stored.len()];
        for (at, &value) in values.iter().enumerate() {
            let (expert, row, col) = (at / (rows * cols), at / cols % rows, at % cols);
            wanted[expert * stored.len() / experts + col / width * 32 * width + row * width + col % width] = value;
        }
        assert_eq!(stored.to_f32(), wanted);
        assert_eq!(HostTensor::from_fractal_nz(&stored, rows, cols).unwrap(), plain);
        assert_eq!(
            HostTensor::from_fractal_nz(&stored.index(1).unwrap(), rows, cols).unwrap(),
            plain.index(1).unwrap()
        );
        assert_refused(HostTensor::from_fractal_nz(&stored, 40, cols), &["FRACTAL_NZ"]);
    }
}

#[test]
fn a_matrix_loads_from_fractal_nz() {
    for text in ["int4:g32", "int8:channel"] {
        let matrix = random(text, 70, 96, 1);
        let stored = matrix.fractal_nz_codes().unwrap();
        let transposed = HostTensor::from_fractal_nz(&stored, 96, 70).unwrap().to_f32();
        assert_eq!(transposed[5 * 70 + 3], matrix.scheme().code.value(matrix.codes(3..4).unwrap()[5]));
        let builder = QuantizedMatrix::builder(matrix.scheme(), 70, 96).scales(matrix.scales(0..70).unwrap());
        let loaded = builder.fractal_nz_codes(&stored).unwrap().build().unwrap();
        assert_eq!(loaded.dequantize().unwrap(), matrix.dequantize().unwrap());
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tensors.safetensors");
    let (ids, empty) =
        (HostTensor::from_i32(&[2], &[-1, 7]).unwrap(), HostTensor::new(DType::F16, &[0, 8], vec![]).unwrap());
    TensorFile::write(&path, &[("ids \"quoted\"", &ids), ("empty", &empty)]).unwrap();
    assert_refused(TensorFile::write(&path, &[("x", &ids), ("x", &ids)]), &["\"x\" is taken"]);
    assert_refused(replace_file(&path, |_| Err(Error::Invalid("stop".into()))), &["stop"]);
    let file = TensorFile::open(&path).unwrap();
    assert_eq!((file.get("ids \"quoted\"").unwrap(), file.get("empty").unwrap()), (ids, empty));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert_refused(file.get("x"), &["tensors.safetensors", "empty"]);
}
