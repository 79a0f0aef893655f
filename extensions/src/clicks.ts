/** How the panel's buttons take a click. */

/**
 * A button of the panel leaves the keyboard to the notebook, as those of the notebook's toolbar do.
 *
 * It also acts only once for a double click. By the second click another button may have taken its place,
 * or a dialog may cover the page, so that click is dropped wherever it lands. The pager is exempt, because
 * turning pages quickly is what it is for.
 */
export function handleClicks(panel: HTMLElement, focusNotebook: () => void): void {
  let dropsRepeats = false;

  const dropIfRepeated = (event: MouseEvent) => {
    if (dropsRepeats && event.detail > 1) {
      event.preventDefault();
      event.stopImmediatePropagation();
    }
  };
  const notePress = (event: MouseEvent) => {
    const button = event.target instanceof Element ? event.target.closest('button') : null;
    dropsRepeats = panel.contains(button) && !button?.closest('.ezpz-pager');
    if (panel.contains(button)) {
      event.preventDefault();
      focusNotebook();
    }
  };

  for (const type of ['mousedown', 'mouseup', 'click', 'dblclick'] as const) {
    window.addEventListener(type, dropIfRepeated, true);
  }
  window.addEventListener('mousedown', notePress, true);
}
