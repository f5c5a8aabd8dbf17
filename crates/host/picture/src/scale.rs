//! Scales a picture down as its rows come. Each new pixel is the mean of the area that it covers.

use crate::Size;

pub(crate) struct Scaler {
    from: Size,
    to: Size,
    columns: Vec<Share>,
    rows_taken: usize,
    /// The latest row at the new width, with a spare pixel at its end.
    narrow: Vec<[f32; 3]>,
    /// The new row that is being added up.
    sums: Vec<[f32; 3]>,
    rgb: Vec<u8>,
}

/// An old pixel lies in the new pixel `index`, and perhaps partly in the next.
struct Share {
    index: usize,
    here: f32,
    next: f32,
    is_last: bool,
}

impl Scaler {
    pub(crate) fn new(from: Size, to: Size) -> Self {
        Self {
            from,
            to,
            columns: (0..from.width).map(|x| Share::of(x, from.width, to.width)).collect(),
            rows_taken: 0,
            narrow: vec![[0.0; 3]; to.width + 1],
            sums: vec![[0.0; 3]; to.width],
            rgb: Vec::with_capacity(3 * to.width * to.height),
        }
    }

    /// A row of grey or RGB, with or without alpha, at a byte a channel.
    pub(crate) fn push(&mut self, row: &[u8]) {
        self.narrow.fill([0.0; 3]);
        for (pixel, share) in row.chunks_exact(row.len() / self.from.width).zip(&self.columns) {
            let colour = on_white(pixel);
            add(&mut self.narrow[share.index], colour, share.here);
            add(&mut self.narrow[share.index + 1], colour, share.next);
        }
        let share = Share::of(self.rows_taken, self.from.height, self.to.height);
        self.rows_taken += 1;
        for (sum, &colour) in self.sums.iter_mut().zip(&self.narrow) {
            add(sum, colour, share.here);
            if share.is_last {
                let [red, green, blue] = std::mem::take(sum);
                self.rgb.extend_from_slice(&[round(red), round(green), round(blue)]);
                add(sum, colour, share.next);
            }
        }
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        self.rgb
    }
}

impl Share {
    /// Counts in units of which an old pixel has `to`, and a new one `from`.
    fn of(old: usize, from: usize, to: usize) -> Self {
        let index = old * to / from;
        let room = (index + 1) * from - old * to;
        let here = room.min(to);
        let part = |units: usize| units as f32 / from as f32;
        Self { index, here: part(here), next: part(to - here), is_last: room <= to }
    }
}

fn on_white(pixel: &[u8]) -> [f32; 3] {
    let (red, green, blue, alpha) = match *pixel {
        [grey] => (grey, grey, grey, 255),
        [grey, alpha] => (grey, grey, grey, alpha),
        [red, green, blue] => (red, green, blue, 255),
        [red, green, blue, alpha] => (red, green, blue, alpha),
        _ => (0, 0, 0, 0),
    };
    let cover = f32::from(alpha) / 255.0;
    let blend = |channel: u8| 255.0 - f32::from(255 - channel) * cover;
    [blend(red), blend(green), blend(blue)]
}

fn add(sum: &mut [f32; 3], colour: [f32; 3], weight: f32) {
    sum[0] += colour[0] * weight;
    sum[1] += colour[1] * weight;
    sum[2] += colour[2] * weight;
}

fn round(channel: f32) -> u8 {
    (channel + 0.5) as u8
}
