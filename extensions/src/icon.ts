import { LabIcon } from '@jupyterlab/ui-components';

/** Four ranks in a ring. */
export const ranksIcon = new LabIcon({
  name: 'ezpz-nb:ranks',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M6 2a4 4 0 1 0 0 8 4 4 0 0 0 0-8zm12 0a4 4 0 1 0 0 8 4 4 0 0 0 0-8z
      M6 14a4 4 0 1 0 0 8 4 4 0 0 0 0-8zm12 0a4 4 0 1 0 0 8 4 4 0 0 0 0-8z
      M9 5v2h6V5zm0 12v2h6v-2zM5 9v6h2V9zm12 0v6h2V9z"/></svg>`
});

export const powerIcon = new LabIcon({
  name: 'ezpz-nb:power',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="none" stroke="#616161" stroke-width="2.4" d="M12 3v9M7.2 7a7.5 7.5 0 1 0 9.6 0"/></svg>`
});
