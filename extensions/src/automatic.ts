/** Labels each cell with where automatic mode would run it. The kernel decides, so the rules exist once. */

import { Cell } from '@jupyterlab/cells';

import { Link } from './link';

const TYPING_MS = 300;

function label(cell: Cell, place: string | null): void {
  if (place) {
    cell.node.dataset.ezpzPlace = place;
    cell.node.style.setProperty('--ezpz-label', JSON.stringify(`automatic: ${place}`));
  } else {
    delete cell.node.dataset.ezpzPlace;
  }
}

export function markPlaces(link: Link): void {
  const { notebook } = link;
  let known = new Map<string, string | null>();
  let [isOn, timer] = [false, 0];
  const sourceOf = ({ model }: Cell) => (model.type === 'code' ? model.sharedModel.getSource() : '');
  const cells = () => (notebook.isDisposed ? [] : notebook.content.widgets);

  const refresh = async () => {
    const sources = isOn ? [...new Set(cells().map(sourceOf))] : [];
    known = new Map([...known].filter(([source]) => sources.includes(source)));
    const unknown = sources.filter(source => !known.has(source));
    if (unknown.length) {
      const places = await link.places(unknown);
      places?.forEach((place, index) => known.set(unknown[index], place));
    }
    cells().forEach(cell => label(cell, (isOn && known.get(sourceOf(cell))) || null));
  };

  link.changed.connect(() => {
    if (isOn !== Boolean(link.report?.automatic)) {
      isOn = !isOn;
      void refresh();
    }
  });
  notebook.model?.contentChanged.connect(() => {
    timer ||= isOn ? window.setTimeout(() => ((timer = 0), void refresh()), TYPING_MS) : 0;
  });
}
