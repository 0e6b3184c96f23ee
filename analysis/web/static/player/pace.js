// Decides how many steps playback moves at a time. Steps are skipped evenly, so the views know which to load ahead.
"use strict";

const SCREEN_FPS = 60;
const MIN_FPS = 5; // Below this, playback slows down instead of skipping more.
const TOLERATED_SHARE = 0.05; // Of the time, which the clock may spend waiting for pictures.
const MAX_DELAY_SECONDS = 0.3; // Beyond that share.

class Pace {
  thinning = 1;
  delay = 0;

  /** For a rate in steps a second. */
  stride(rate) {
    return Math.max(1, Math.min(Math.ceil(rate / SCREEN_FPS) * this.thinning, Math.floor(rate / MIN_FPS)));
  }

  /** Takes the seconds that have passed, and those of them that the clock waited. Long waits halve the pictures. */
  count(seconds, waited) {
    this.delay = Math.max(0, this.delay + waited - TOLERATED_SHARE * seconds);
    if (this.delay > MAX_DELAY_SECONDS) Object.assign(this, { delay: 0, thinning: 2 * this.thinning });
  }
}
